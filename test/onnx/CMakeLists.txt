find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED)
kiln_test(onnx_test kiln_driver kiln_module kiln_onnx kiln_reference onnx onnx_proto)
