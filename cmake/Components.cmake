# Compiler settings, and the functions that declare a component and its tests.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

option(KILN_WERROR "Treat compiler warnings as errors" ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare
                    $<$<BOOL:${KILN_WERROR}>:-Werror>)

find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

# kiln_component(NAME [NUMERIC] [USES target...] [PRIVATE target...])
# Builds every source under the current folder. Kiln's time goes to LLVM and to the NUMERIC components, so
# the default build optimises the others lightly and builds sooner.
function(kiln_component name)
  cmake_parse_arguments(ARG "NUMERIC" "" "USES;PRIVATE" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
  if(NOT CMAKE_BUILD_TYPE)
    target_compile_options(${name} PRIVATE $<IF:$<BOOL:${ARG_NUMERIC}>,-O2,-O1>)
  endif()
endfunction()

# kiln_test(NAME target...): one GoogleTest program from the sources in the current folder.
function(kiln_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES
    ENVIRONMENT "KILN_SOURCE_DIR=${PROJECT_SOURCE_DIR}" TIMEOUT 900)
endfunction()

# kiln_python_tests(): a test for each test_*.py in the current folder, with the built `kiln` on its path.
function(kiln_python_tests)
  file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  foreach(script IN LISTS scripts)
    cmake_path(GET script STEM name)
    add_test(NAME ${folder}.${name} COMMAND ${PROJECT_SOURCE_DIR}/test/harness/run_python ${PROJECT_BINARY_DIR} ${script})
    set_tests_properties(${folder}.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
  endforeach()
endfunction()
