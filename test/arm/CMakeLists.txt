kiln_test(arm_test kiln_harness)
target_compile_definitions(arm_test PRIVATE KILN_CLANG="${KILN_CLANG}")
