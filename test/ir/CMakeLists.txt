kiln_test(ir_test kiln_ir)
