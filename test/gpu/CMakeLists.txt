find_package(OpenCL REQUIRED)
kiln_test(gpu_test kiln_harness kiln_debug ${CMAKE_DL_LIBS} OpenCL::OpenCL)
add_library(lesser_device MODULE lesser_device.c)
target_link_libraries(lesser_device PRIVATE OpenCL::OpenCL ${CMAKE_DL_LIBS})
add_dependencies(gpu_test kiln lesser_device)
target_compile_definitions(gpu_test PRIVATE KILN_CUDA_SIM="${PROJECT_BINARY_DIR}/cuda-sim/libcuda.so.1"
                                            KILN_LESSER_DEVICE="$<TARGET_FILE:lesser_device>"
                                            KILN_PROGRAM="$<TARGET_FILE:kiln>")
if(TARGET cuda_sim)
  add_dependencies(gpu_test cuda_sim)
  target_include_directories(gpu_test SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
else()
  set_source_files_properties(cuda_runtime_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()

# A sample of the conformance cases on each GPU target. Without the stride, the same command runs them all.
function(kiln_conformance_sample target stride)
  add_test(NAME Conformance.${target} COMMAND conformance_test --gtest_filter=*Compiled*)
  set_tests_properties(Conformance.${target} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "KILN_CONFORMANCE_TARGET=${target};KILN_CONFORMANCE_STRIDE=${stride};LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/cuda-sim")
endfunction()
kiln_conformance_sample(opencl 151)
kiln_conformance_sample(adreno 211)
if(TARGET cuda_sim)
  kiln_conformance_sample(cuda 61)
endif()
