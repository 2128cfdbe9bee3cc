find_package(nlohmann_json REQUIRED)
find_library(KILN_LIBZIP zip REQUIRED)
kiln_component(kiln_module USES kiln_support
  PRIVATE kiln_onnx kiln_object kiln_runtime_host nlohmann_json::nlohmann_json ${KILN_LIBZIP} ${CMAKE_DL_LIBS})
