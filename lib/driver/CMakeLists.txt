kiln_component(kiln_driver
  USES kiln_onnx kiln_link kiln_graph_passes kiln_plan_passes
  PRIVATE kiln_dump kiln_cpu kiln_cuda kiln_opencl)
