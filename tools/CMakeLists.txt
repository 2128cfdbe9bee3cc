find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(kiln ${sources})
target_link_libraries(kiln PRIVATE kiln_tune kiln_debug kiln_driver kiln_module kiln_cache CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(cli/command_line.cpp PROPERTIES COMPILE_DEFINITIONS "KILN_VERSION=\"${PROJECT_VERSION}\"")

# The tuner's runner loads no LLVM.
add_executable(kiln-measure measure/main.cpp)
target_link_libraries(kiln-measure PRIVATE kiln_module nlohmann_json::nlohmann_json)
target_link_options(kiln-measure PRIVATE LINKER:--as-needed)

add_subdirectory(segment)
add_dependencies(kiln kiln-measure kiln-segment)

# A program's own copies of templates replace the libraries' when it is linked, so they must be as fast.
if(NOT CMAKE_BUILD_TYPE)
  set_property(TARGET kiln kiln-measure APPEND PROPERTY COMPILE_OPTIONS -O1)
endif()

# Under this name, the program acts as `kiln compile`.
add_custom_command(TARGET kiln POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink kiln ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/compile)
