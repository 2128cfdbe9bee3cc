kiln_component(kiln_cpu USES kiln_kernel PRIVATE kiln_loop_passes)
kiln_use_llvm(kiln_cpu)
