kiln_test(graph_test kiln_graph)
