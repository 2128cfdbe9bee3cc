find_path(KILN_CUDA_INCLUDE cuda.h HINTS ${PROJECT_BINARY_DIR}/nvidia/include $ENV{CUDA_HOME}/include
                                         /usr/local/cuda/include)
if(NOT KILN_CUDA_INCLUDE)
  message(STATUS "No cuda.h, so the CUDA test driver is not built; tools/bootstrap gets it")
  return()
endif()

set(folder ${PROJECT_BINARY_DIR}/cuda-sim)
add_library(cuda_sim SHARED driver.cpp block_runner.cpp host_compiler.cpp memory.cpp)
target_include_directories(cuda_sim SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
target_link_libraries(cuda_sim PRIVATE kiln_support ${CMAKE_DL_LIBS})
# The fortified longjmp refuses to jump to another stack.
target_compile_options(cuda_sim PRIVATE -O2 -U_FORTIFY_SOURCE)
target_compile_definitions(cuda_sim PRIVATE KILN_CLANGXX="${KILN_CLANGXX}")
target_link_options(cuda_sim PRIVATE -Wl,--exclude-libs,ALL)
set_target_properties(cuda_sim PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder})
foreach(header prelude.h thread.h)
  configure_file(${header} ${folder}/${header} COPYONLY)
endforeach()
