kiln_component(kiln_kernel USES kiln_ir kiln_target)
