find_package(nlohmann_json REQUIRED)
kiln_component(kiln_tune USES kiln_driver PRIVATE nlohmann_json::nlohmann_json)
