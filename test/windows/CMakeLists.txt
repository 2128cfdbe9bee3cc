kiln_test(windows_test kiln_harness)
kiln_python_tests()
