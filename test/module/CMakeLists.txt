kiln_test(module_test kiln_link kiln_module kiln_runtime_host)

set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels)
foreach(family x86_64 aarch64)
  add_custom_command(OUTPUT ${kernels}_${family}.o DEPENDS kernels.c
    COMMAND ${KILN_CLANG} --target=${family}-unknown-linux-gnu -O1 -fPIC -ffreestanding -fvisibility=hidden
            -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.c -o ${kernels}_${family}.o)
  target_sources(module_test PRIVATE ${kernels}_${family}.o)
  set_source_files_properties(${kernels}_${family}.o PROPERTIES HEADER_FILE_ONLY ON EXTERNAL_OBJECT OFF)
endforeach()
add_dependencies(module_test kiln)
target_compile_definitions(module_test PRIVATE KILN_KERNELS="${kernels}" KILN_CLANG="${KILN_CLANG}"
                                               KILN_PROGRAM="$<TARGET_FILE:kiln>")
