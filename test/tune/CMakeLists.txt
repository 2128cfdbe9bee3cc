kiln_test(tune_test kiln_tune kiln_harness)
add_dependencies(tune_test kiln)
target_compile_definitions(tune_test PRIVATE KILN_BUILD="${PROJECT_BINARY_DIR}")
