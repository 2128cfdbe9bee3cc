kiln_test(random_test kiln_harness)
