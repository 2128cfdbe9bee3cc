kiln_component(kiln_graph USES kiln_ir)
set_source_files_properties(ops/winograd_weights.cpp PROPERTIES COMPILE_OPTIONS -O2)
