kiln_component(kiln_target USES kiln_support)
kiln_use_llvm(kiln_target)
