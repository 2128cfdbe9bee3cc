kiln_test(arm_test kiln_harness)
