#include "lib/link/embedded.h"

#define KILN_EMBED(name, path)                                                                     \
  asm(".pushsection .rodata\n" #name "_begin: .incbin \"" path "\"\n" #name "_end:\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name##_begin[], name##_end[];        \
  static std::string_view name() { return {name##_begin, name##_end}; }

KILN_EMBED(moduleHeader, KILN_ABI_HEADER)
KILN_EMBED(x86Cpu, KILN_RUNTIME_DIR "/x86_64_cpu.o")
KILN_EMBED(armCpu, KILN_RUNTIME_DIR "/aarch64_cpu.o")

namespace kiln {

std::string_view runtimeObject(const Target& target) { return target.cpu.isX86() ? x86Cpu() : armCpu(); }

std::string_view abiHeader() { return moduleHeader(); }

}  // namespace kiln
