kiln_test(support_test kiln_support)
