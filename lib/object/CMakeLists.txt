kiln_component(kiln_object USES kiln_support)
kiln_use_llvm(kiln_object)
