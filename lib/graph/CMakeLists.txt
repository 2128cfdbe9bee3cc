kiln_component(kiln_graph USES kiln_ir)
