find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
find_library(KILN_ZSTD zstd REQUIRED)
find_library(KILN_LLD_COFF lldCOFF REQUIRED HINTS /usr/lib/llvm-19/lib)
find_library(KILN_LLD_ELF lldELF REQUIRED HINTS /usr/lib/llvm-19/lib)
find_library(KILN_LLD_COMMON lldCommon REQUIRED HINTS /usr/lib/llvm-19/lib)

kiln_component(kiln_link USES kiln_estimate kiln_object
  PRIVATE kiln_cache nlohmann_json::nlohmann_json ${KILN_LLD_COFF} ${KILN_LLD_ELF} ${KILN_LLD_COMMON}
          ZLIB::ZLIB ${KILN_ZSTD})
kiln_use_llvm(kiln_link)

set(abi_header ${PROJECT_SOURCE_DIR}/include/kiln/module.h)
get_target_property(runtime_objects kiln_runtime OBJECTS)
add_dependencies(kiln_link kiln_runtime)
set_source_files_properties(embedded.cpp PROPERTIES OBJECT_DEPENDS "${runtime_objects};${abi_header}"
  COMPILE_DEFINITIONS "KILN_RUNTIME_DIR=\"${PROJECT_BINARY_DIR}/lib/runtime\";KILN_ABI_HEADER=\"${abi_header}\"")
set_source_files_properties(metadata.cpp PROPERTIES COMPILE_DEFINITIONS "KILN_VERSION=\"${PROJECT_VERSION}\"")
