kiln_component(kiln_kernel USES kiln_graph kiln_target)
