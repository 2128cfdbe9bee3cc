kiln_test(passes_test kiln_harness)
