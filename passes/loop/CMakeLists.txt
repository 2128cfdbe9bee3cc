kiln_component(kiln_loop_passes USES kiln_ir)
