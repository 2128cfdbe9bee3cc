find_path(KILN_CUDA_INCLUDE cuda.h HINTS ${PROJECT_BINARY_DIR}/nvidia/include $ENV{CUDA_HOME}/include
                                         /usr/local/cuda/include)
if(NOT KILN_CUDA_INCLUDE)
  message(STATUS "No cuda.h, so the CUDA test driver is not built; tools/bootstrap gets it")
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_sim SHARED ${sources})
target_include_directories(cuda_sim SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
target_link_libraries(cuda_sim PRIVATE kiln_support)
# As in PTX, integers wrap, memory has no type, and nothing fuses unasked. A warp's lanes become vectors.
target_compile_options(cuda_sim PRIVATE -O2 -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno
  -fvisibility-inlines-hidden -fno-semantic-interposition -Wno-pass-failed
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>)
target_link_options(cuda_sim PRIVATE -Wl,--exclude-libs,ALL -Wl,-Bsymbolic)
set_target_properties(cuda_sim PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/cuda-sim)
