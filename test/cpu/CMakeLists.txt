kiln_test(cpu_test kiln_harness)
