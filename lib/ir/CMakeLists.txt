kiln_component(kiln_ir USES kiln_support)
