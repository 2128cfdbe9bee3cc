find_package(OpenCL REQUIRED)
find_package(nlohmann_json REQUIRED)
kiln_test(gpu_test kiln_harness kiln_debug nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS} OpenCL::OpenCL)
add_library(lesser_device MODULE lesser_device.c)
target_link_libraries(lesser_device PRIVATE OpenCL::OpenCL ${CMAKE_DL_LIBS})
add_dependencies(gpu_test kiln lesser_device)
target_compile_definitions(gpu_test PRIVATE KILN_CUDA_SIM="${PROJECT_BINARY_DIR}/cuda-sim/libcuda.so.1"
                                            KILN_LESSER_DEVICE="$<TARGET_FILE:lesser_device>"
                                            KILN_PROGRAM="$<TARGET_FILE:kiln>")
if(TARGET cuda_sim)
  add_dependencies(gpu_test cuda_sim)
  target_include_directories(gpu_test SYSTEM PRIVATE ${KILN_CUDA_INCLUDE})
  set_source_files_properties(cuda_runtime_test.cpp PROPERTIES COMPILE_DEFINITIONS KILN_CUDA_INCLUDE="${KILN_CUDA_INCLUDE}")
else()
  set_source_files_properties(cuda_runtime_test.cpp ptx_runner_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
kiln_python_tests()

# A sample of the conformance cases on each GPU target. Without the stride, the same command runs them all.
function(kiln_conformance_sample name target stride)
  add_test(NAME Conformance.${name} COMMAND conformance_test --gtest_filter=*Compiled*)
  set(settings KILN_CONFORMANCE_TARGET=${target} KILN_CONFORMANCE_STRIDE=${stride} ${ARGN}
               LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/cuda-sim)
  set_tests_properties(Conformance.${name} PROPERTIES TIMEOUT 900 ENVIRONMENT "${settings}")
endfunction()
kiln_conformance_sample(opencl opencl 151)
kiln_conformance_sample(adreno adreno 211)
if(TARGET cuda_sim)
  kiln_conformance_sample(cuda cuda 61 KILN_CONFORMANCE_ARCH=sm_120)
  # With no folder of ONNX's cases, the regression cases are left.
  kiln_conformance_sample(cuda_regressions cuda 1 KILN_CONFORMANCE_ARCH=sm_80 KILN_ONNX_TESTS=none)
endif()
