kiln_test(random_test kiln_harness)

# Each GPU target takes a few seeds of its own.
function(kiln_random_sample target first end)
  add_test(NAME RandomGraphs.${target} COMMAND random_test)
  set(settings KILN_RANDOM_TARGET=${target} KILN_RANDOM_FIRST=${first} KILN_RANDOM_GRAPHS=${end} ${ARGN}
               LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/cuda-sim)
  set_tests_properties(RandomGraphs.${target} PROPERTIES TIMEOUT 900 ENVIRONMENT "${settings}")
endfunction()
kiln_random_sample(opencl 200 212)
kiln_random_sample(adreno 212 220)
if(TARGET cuda_sim)
  kiln_random_sample(cuda 220 244 KILN_RANDOM_ARCH=sm_80)
endif()
