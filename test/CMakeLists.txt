find_package(GTest REQUIRED)
include(GoogleTest)

# The tests mirror the tree: each folder here with a CMakeLists.txt is one test program or fixture.
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
