# The runtime is not part of Kiln's own program: it is compiled for each platform and device, and lib/link
# embeds the objects.
set(common api.cpp context.cpp interpreter.cpp tensors.cpp error.cpp cpu_features.cpp progress.cpp weights.cpp
           weights_places.cpp parallel_checksum.cpp)
set(cpu_sources cpu_device.cpp thread_pool.cpp)
set(cpu_flags -DKILN_NO_DRIVERS)
set(cuda_sources cuda_device.cpp cuda_gpu.cpp cuda_queue.cpp)
set(opencl_sources opencl_device.cpp opencl_gpu.cpp)

set(flags -std=c++20 -O2 -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${KILN_WERROR}>:-Werror>
          -ffreestanding -nostdlibinc -fno-exceptions -fno-rtti -fno-ident -fno-stack-protector
          -fasynchronous-unwind-tables -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include)
file(GLOB headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/include/kiln/module.h)

# kiln_runtime_platform(NAME SOURCES file... FLAGS flag...): NAME_DEVICE.o for each device. Each is compiled as
# one unit, since not every object format has a linker that joins objects into one.
function(kiln_runtime_platform name)
  cmake_parse_arguments(ARG "" "" "SOURCES;FLAGS" ${ARGN})
  foreach(device cpu cuda opencl)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}_${device}.o)
    set(sources ${common} ${${device}_sources} ${ARG_SOURCES})
    list(TRANSFORM sources PREPEND --include= OUTPUT_VARIABLE includes)
    add_custom_command(OUTPUT ${object}
      COMMAND ${KILN_CLANGXX} ${flags} ${${device}_flags} ${ARG_FLAGS} ${includes} -x c++ -c /dev/null -o ${object}
      DEPENDS ${sources} ${headers}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  set(objects ${objects} PARENT_SCOPE)
endfunction()

set(linux_sources system_linux.cpp cores.cpp cgroup.cpp)
kiln_runtime_platform(linux_x86 SOURCES ${linux_sources} elf_symbols.cpp
  FLAGS --target=x86_64-unknown-linux-gnu -fPIC -fvisibility=hidden)
kiln_runtime_platform(linux_arm SOURCES ${linux_sources} elf_symbols.cpp
  FLAGS --target=aarch64-unknown-linux-gnu -fPIC -fvisibility=hidden
        -mno-outline-atomics  # Outlined ones live in libgcc.
        -ffixed-x18)          # Android keeps its shadow call stack there.
kiln_runtime_platform(windows_x86 SOURCES system_windows.cpp coff_symbols.cpp
  FLAGS --target=x86_64-pc-windows-msvc -fno-addrsig -mno-incremental-linker-compatible)  # That would add a date.
add_custom_target(kiln_runtime DEPENDS ${objects})
set_target_properties(kiln_runtime PROPERTIES OBJECTS "${objects}")

# With these, the compiler counts cores and looks for weights as a module will.
add_library(kiln_runtime_host STATIC ${linux_sources} error.cpp weights_places.cpp)
target_include_directories(kiln_runtime_host PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
