kiln_component(kiln_reference NUMERIC USES kiln_graph)
