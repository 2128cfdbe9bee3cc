#include "lib/link/embedded.h"

#include "lib/support/error.h"

#define KILN_EMBED(name, path)                                                              \
  asm(".pushsection .rodata\n.balign 8\n" #name "_begin: .incbin \"" path "\"\n" #name      \
      "_end:\n.popsection");                                                                \
  extern "C" __attribute__((visibility("hidden"))) const char name##_begin[], name##_end[]; \
  static std::string_view name() { return {name##_begin, name##_end}; }

// A device that is missing from the switch does not compile.
#define KILN_EMBED_RUNTIMES(platform)                                       \
  KILN_EMBED(platform##_cpu, KILN_RUNTIME_DIR "/" #platform "_cpu.o")       \
  KILN_EMBED(platform##_cuda, KILN_RUNTIME_DIR "/" #platform "_cuda.o")     \
  KILN_EMBED(platform##_opencl, KILN_RUNTIME_DIR "/" #platform "_opencl.o") \
  static std::string_view platform(kiln::Device device) {                   \
    switch (device) {                                                       \
      case kiln::Device::Cpu: return platform##_cpu();                      \
      case kiln::Device::Cuda: return platform##_cuda();                    \
      case kiln::Device::OpenCl: return platform##_opencl();                \
    }                                                                       \
    kiln::bug("a device has no runtime for " #platform);                    \
  }

KILN_EMBED(moduleHeader, KILN_ABI_HEADER)
KILN_EMBED_RUNTIMES(linux_x86)
KILN_EMBED_RUNTIMES(linux_arm)
KILN_EMBED_RUNTIMES(windows_x86)

namespace kiln {

std::string_view runtimeObject(const Target& target) {
  switch (target.cpu.os) {
    case Os::Linux:
    case Os::Android: return (target.cpu.isX86() ? linux_x86 : linux_arm)(target.device);
    case Os::Windows: return windows_x86(target.device);
    case Os::None: break;
  }
  bug("{} has no runtime", target.cpu.triple());
}

std::string_view abiHeader() { return moduleHeader(); }

}  // namespace kiln
