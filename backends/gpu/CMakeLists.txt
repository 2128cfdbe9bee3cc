kiln_component(kiln_gpu USES kiln_kernel)
