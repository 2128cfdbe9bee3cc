find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
kiln_component(kiln_module USES kiln_support PRIVATE kiln_onnx nlohmann_json::nlohmann_json ZLIB::ZLIB ${CMAKE_DL_LIBS})
