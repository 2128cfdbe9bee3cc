kiln_test(formats_test kiln_module)
