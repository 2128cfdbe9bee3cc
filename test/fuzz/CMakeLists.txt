kiln_test(fuzz_test kiln_onnx kiln_module kiln_tune)

# For tools/fuzz, in a build tree with sanitizers. It takes the one file of lib/tune that it needs, and so no backend.
find_package(nlohmann_json REQUIRED)
add_executable(kiln-fuzz EXCLUDE_FROM_ALL libfuzzer/entry.cpp targets.cpp ${PROJECT_SOURCE_DIR}/lib/tune/records.cpp)
target_link_libraries(kiln-fuzz PRIVATE kiln_kernel kiln_onnx kiln_module nlohmann_json::nlohmann_json)
target_include_directories(kiln-fuzz PRIVATE ${PROJECT_BINARY_DIR}/lib/tune)
target_link_options(kiln-fuzz PRIVATE -fsanitize=fuzzer)
