#include "lib/link/embedded.h"

#define KILN_EMBED(name, path)                                                                     \
  asm(".pushsection .rodata\n" #name "_begin: .incbin \"" path "\"\n" #name "_end:\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name##_begin[], name##_end[];        \
  static std::string_view name() { return {name##_begin, name##_end}; }

KILN_EMBED(moduleHeader, KILN_ABI_HEADER)
KILN_EMBED(x86Cpu, KILN_RUNTIME_DIR "/x86_64_cpu.o")
KILN_EMBED(armCpu, KILN_RUNTIME_DIR "/aarch64_cpu.o")
KILN_EMBED(x86Cuda, KILN_RUNTIME_DIR "/x86_64_cuda.o")
KILN_EMBED(armCuda, KILN_RUNTIME_DIR "/aarch64_cuda.o")
KILN_EMBED(x86OpenCl, KILN_RUNTIME_DIR "/x86_64_opencl.o")
KILN_EMBED(armOpenCl, KILN_RUNTIME_DIR "/aarch64_opencl.o")

namespace kiln {

std::string_view runtimeObject(const Target& target) {
  const bool isX86 = target.cpu.isX86();
  if (target.device == Device::Cuda) return isX86 ? x86Cuda() : armCuda();
  if (target.device == Device::OpenCl) return isX86 ? x86OpenCl() : armOpenCl();
  return isX86 ? x86Cpu() : armCpu();
}

std::string_view abiHeader() { return moduleHeader(); }

}  // namespace kiln
