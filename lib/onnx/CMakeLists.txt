find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED)
kiln_component(kiln_onnx USES kiln_graph PRIVATE kiln_reference onnx_proto)
