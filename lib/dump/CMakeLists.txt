find_package(nlohmann_json REQUIRED)
kiln_component(kiln_dump USES kiln_plan_passes PRIVATE nlohmann_json::nlohmann_json)

# The report's page is assembled here, and becomes a string in the program.
set(page_parts report/page.html report/style.css report/script.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_parts})
file(READ report/page.html page)
file(READ report/style.css REPORT_STYLE)
file(READ report/script.js REPORT_SCRIPT)
file(CONFIGURE OUTPUT report_page.inc CONTENT "R\"page(${page})page\"\n" @ONLY)
target_include_directories(kiln_dump PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
