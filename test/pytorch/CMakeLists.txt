kiln_python_tests()
