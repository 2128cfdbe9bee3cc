find_package(nlohmann_json REQUIRED)
kiln_component(kiln_tune USES kiln_driver PRIVATE nlohmann_json::nlohmann_json)

# The records that ship with Kiln become a string in the program.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS built_in_records.jsonl)
file(READ built_in_records.jsonl BUILT_IN_RECORDS)
file(CONFIGURE OUTPUT built_in_records.inc CONTENT "R\"records(@BUILT_IN_RECORDS@)records\"\n" @ONLY)
target_include_directories(kiln_tune PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
