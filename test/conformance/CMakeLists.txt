kiln_test(conformance_test kiln_driver kiln_module kiln_onnx kiln_reference)

# ONNX's test data is not part of the repository.
cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH parent)
set(archive ${parent}/shared/onnx-tests-2026-08.tar.xz)
set(unpacked ${CMAKE_CURRENT_BINARY_DIR}/onnx-tests-2026-08)
if(EXISTS ${archive} AND NOT EXISTS ${unpacked})
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${unpacked}.part)
  file(RENAME ${unpacked}.part/onnx-tests ${unpacked})
endif()
target_compile_definitions(conformance_test PRIVATE KILN_UNPACKED_ONNX_TESTS="${unpacked}"
  KILN_CASES="${CMAKE_CURRENT_SOURCE_DIR}" KILN_WINE_SCRIPT="${PROJECT_SOURCE_DIR}/test/wine/run"
  KILN_WINE_FOLDER="${PROJECT_BINARY_DIR}/test/wine")

add_test(NAME Conformance.opencl_field COMMAND conformance_test --gtest_filter=*Compiled*)
set_tests_properties(Conformance.opencl_field PROPERTIES TIMEOUT 900
  ENVIRONMENT "KILN_CONFORMANCE_TARGET=opencl;KILN_CONFORMANCE_FILTER=/field/")
