kiln_component(kiln_opencl USES kiln_gpu)
