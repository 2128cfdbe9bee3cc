# The runtime is not part of Kiln's own program: it is compiled for each processor family and device, and
# lib/link embeds the objects.
set(common api.cpp context.cpp interpreter.cpp tensors.cpp error.cpp system.cpp cgroup.cpp cpu_features.cpp
           progress.cpp weights.cpp parallel_checksum.cpp cores.cpp)
set(cpu_sources cpu_device.cpp thread_pool.cpp)
set(cuda_sources cuda_device.cpp cuda_gpu.cpp cuda_queue.cpp)
set(opencl_sources opencl_device.cpp opencl_gpu.cpp)

set(flags -std=c++20 -O2 -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${KILN_WERROR}>:-Werror>
          -fPIC -fvisibility=hidden -ffreestanding -nostdlibinc -fno-exceptions -fno-rtti -fno-ident
          -fno-stack-protector -fasynchronous-unwind-tables
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include)
set(aarch64_flags -mno-outline-atomics  # Outlined ones live in libgcc.
                  -ffixed-x18)          # Android keeps its shadow call stack there.

file(GLOB headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/include/kiln/module.h)
foreach(family x86_64 aarch64)
  foreach(device cpu cuda opencl)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${family}_${device}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${KILN_CLANGXX} --target=${family}-unknown-linux-gnu ${flags} ${${family}_flags}
              -r -nostdlib -fuse-ld=lld ${common} ${${device}_sources} -o ${object}
      DEPENDS ${common} ${${device}_sources} ${headers}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
endforeach()
add_custom_target(kiln_runtime DEPENDS ${objects})
set_target_properties(kiln_runtime PROPERTIES OBJECTS "${objects}")
