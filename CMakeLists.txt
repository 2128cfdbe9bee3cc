cmake_minimum_required(VERSION 3.22)
include(cmake/Toolchain.cmake)
project(Kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_TESTS "Build the tests and the CUDA test driver" ON)
option(KILN_PORTABLE "Link LLVM in, and install the other libraries beside the program" OFF)
include(cmake/Components.cmake)
include(cmake/Llvm.cmake)

# Each folder may include only the folders before it; test/layering holds this order.
set(KILN_COMPONENTS
  lib/runtime lib/support lib/cache lib/ir lib/target lib/graph lib/reference lib/onnx lib/kernel lib/estimate
  passes/graph passes/loop passes/plan
  backends/cpu backends/gpu backends/cuda backends/opencl
  lib/object lib/link lib/module lib/dump lib/driver lib/debug lib/tune tools)
foreach(folder IN LISTS KILN_COMPONENTS)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
include(cmake/Install.cmake)

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
