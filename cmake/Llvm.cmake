# LLVM as the target kiln_llvm: its shared library or, in a portable build, the parts that Kiln uses.
find_package(LLVM 19.1 REQUIRED CONFIG HINTS /usr/lib/llvm-19/lib/cmake/llvm)

if(KILN_PORTABLE)
  # lld starts every target that LLVM was built with. Empty functions in their place keep the others out.
  set(unwanted ${LLVM_TARGETS_TO_BUILD})
  list(REMOVE_ITEM unwanted X86 AArch64 ARM)
  # Only link-time optimisation calls Polly, of which Debian ships no archive.
  set(stubs "void _Z18getPollyPluginInfov(void) { __builtin_trap(); }\n")
  # Only a program's manifest needs these, which would bring libxml2 and ICU.
  foreach(name 11isAvailableEv 21WindowsManifestMergerC1Ev 21WindowsManifestMergerD1Ev
               21WindowsManifestMerger5mergeENS_15MemoryBufferRefE 21WindowsManifestMerger17getMergedManifestEv)
    string(APPEND stubs "void _ZN4llvm16windows_manifest${name}(void) { __builtin_trap(); }\n")
  endforeach()
  foreach(target IN LISTS unwanted)
    foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
      string(APPEND stubs "void LLVMInitialize${target}${part}(void) {}\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT llvm_stubs.c CONTENT "${stubs}")
  add_library(kiln_llvm STATIC ${PROJECT_BINARY_DIR}/llvm_stubs.c)

  # lld takes from each archive only what is needed, in any order.
  file(GLOB archives ${LLVM_LIBRARY_DIR}/libLLVM*.a)
  target_link_libraries(kiln_llvm PRIVATE ${archives} z zstd)
  # Unlike a RUNPATH, an RPATH also serves the bundled libraries' own needs.
  add_link_options(LINKER:--gc-sections,--as-needed,--disable-new-dtags)
else()
  add_library(kiln_llvm INTERFACE)
  target_link_libraries(kiln_llvm INTERFACE LLVM)
endif()

# kiln_use_llvm(TARGET): LLVM's headers and libraries, for that target's own sources.
function(kiln_use_llvm target)
  target_include_directories(${target} SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE kiln_llvm)
endfunction()
