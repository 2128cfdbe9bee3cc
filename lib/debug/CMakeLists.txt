find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED)
kiln_component(kiln_debug USES kiln_driver kiln_module PRIVATE kiln_reference onnx_proto)
