kiln_component(kiln_cpu USES kiln_kernel kiln_cache PRIVATE kiln_loop_passes)
kiln_use_llvm(kiln_cpu)
set_source_files_properties(codegen/compile.cpp PROPERTIES COMPILE_DEFINITIONS "KILN_VERSION=\"${PROJECT_VERSION}\"")
