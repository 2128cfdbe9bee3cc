kiln_component(kiln_estimate USES kiln_kernel)
