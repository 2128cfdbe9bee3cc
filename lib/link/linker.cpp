#include "lib/link/linker.h"

#include <lld/Common/Driver.h>
#include <llvm/BinaryFormat/ELF.h>
#include <llvm/InterfaceStub/ELFObjHandler.h>
#include <llvm/InterfaceStub/IFSStub.h>

#include <array>
#include <map>
#include <mutex>

#include "kiln/module.h"
#include "lib/link/archive.h"
#include "lib/link/capture.h"
#include "lib/link/embedded.h"
#include "lib/link/library.h"
#include "lib/support/error.h"
#include "lib/support/output_file.h"
#include "lib/support/signals.h"
#include "lib/support/temporary_folder.h"

LLD_HAS_DRIVER(elf)

namespace kiln {
namespace {

// What lib/runtime/system.h declares. A stub's symbols have no version, so none of these may be a function
// whose versions in glibc differ in meaning.
constexpr std::array kLibcFunctions = {"calloc",       "clock_gettime", "dladdr",    "dlopen",
                                       "dlsym",        "free",          "getauxval", "memcmp",
                                       "memcpy",       "memmove",       "memset",    "pthread_create",
                                       "pthread_join", "realpath",      "strcmp",    "syscall"};

bool isAndroid(const CpuSpec& cpu) { return cpu.os == Os::Android; }

/// The functions of each system library. Android's bionic keeps the loader's in one of their own.
std::map<std::string, std::vector<const char*>> systemLibraries(const CpuSpec& cpu) {
  std::map<std::string, std::vector<const char*>> libraries;
  for (const char* function : kLibcFunctions) {
    const bool isLoaders = std::string_view(function).starts_with("dl");
    libraries[!isAndroid(cpu) ? "libc.so.6" : isLoaders ? "libdl.so" : "libc.so"].push_back(function);
  }
  return libraries;
}

void writeStub(const std::string& path, const std::string& library, const std::vector<const char*>& functions,
               const CpuSpec& cpu) {
  namespace ifs = llvm::ifs;
  ifs::IFSStub stub;
  stub.SoName = library;
  stub.Target.Arch = cpu.isX86() ? llvm::ELF::EM_X86_64 : llvm::ELF::EM_AARCH64;
  stub.Target.Endianness = ifs::IFSEndiannessType::Little;
  stub.Target.BitWidth = ifs::IFSBitWidthType::IFS64;
  for (const char* name : functions) {
    ifs::IFSSymbol& symbol = stub.Symbols.emplace_back(name);
    symbol.Type = ifs::IFSSymbolType::Func;
    symbol.Undefined = symbol.Weak = false;
  }
  if (llvm::Error error = ifs::writeBinaryStub(path, stub)) {
    fail("cannot write '{}': {}", path, llvm::toString(std::move(error)));
  }
}

void runLld(const std::vector<std::string>& arguments) {
  std::vector<const char*> argv = {"ld.lld"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  std::string log;
  llvm::raw_string_ostream stream(log);
  static std::mutex lldHasGlobalState;
  const std::scoped_lock lock(lldHasGlobalState);
  if (lld::lldMain(argv, stream, stream, {{lld::Gnu, &lld::elf::link}}).retCode != 0)
    bug("linking failed: {}", log);
}

/// One run of the linker, on the runtime and the variants' objects.
class Link {
 public:
  explicit Link(const std::vector<ModuleVariant>& variants) {
    add("runtime.o", runtimeObject(variants[0].target));
    for (const ModuleVariant& variant : variants) {
      for (const DeviceImage& image : variant.code) {
        if (image.format == DeviceImage::Format::Object)
          add(fmt::format("kernels{}.o", inputs_.size()), image.bytes);
      }
    }
  }

  void add(const std::string& name, std::string_view bytes) {
    writeFile(inputs_.emplace_back(folder_.file(name)), bytes);
  }

  void addSystemLibraries(const CpuSpec& cpu) {
    for (const auto& [library, functions] : systemLibraries(cpu)) {
      const std::string pipe = folder_.file(library + ".pipe");
      add(library, captureOutput(pipe, [&] { writeStub(pipe, library, functions, cpu); }));
    }
  }

  std::string run(std::vector<std::string> arguments) const {
    const std::string pipe = folder_.file("output.pipe");
    arguments.insert(arguments.end(), {"--threads=1",  // There is too little work for more.
                                       "--output=" + pipe});
    arguments.insert(arguments.end(), inputs_.begin(), inputs_.end());
    return captureOutput(pipe, [&] { runLld(arguments); });
  }

 private:
  DeferredSignals untilTheFolderIsGone_;
  TemporaryFolder folder_;
  std::vector<std::string> inputs_;
};

}  // namespace

std::string linkLibrary(const std::vector<ModuleVariant>& variants, const std::string& alias,
                        const std::string& soname) {
  Link link(variants);
  link.add("payload.ld",
           fmt::format("SECTIONS {{ .kiln.payload ALIGN({}) : {{ *(.kiln.payload) }} }} INSERT AFTER .bss;",
                       Library::kHugePage));
  const CpuSpec& cpu = variants[0].target.cpu;
  link.addSystemLibraries(cpu);
  std::vector<std::string> arguments = {
      "-shared",
      "-zdefs",          // A kernel that needs more than the stub offers is a bug to find now.
      "-Bsymbolic",      // Every module defines the same entry point, and must reach its own.
      "-znow",           // No symbol lookup in the middle of a run.
      "-znoexecstack",   // Loading must not make the host's stack executable.
      "--eh-frame-hdr",  // Lets profilers and debuggers unwind through a kernel.
      fmt::format("--defsym={}={}", alias == KILN_ENTRY_POINT ? alias + "_" : alias, KILN_ENTRY_POINT),
  };
  if (!soname.empty()) arguments.push_back("--soname=" + soname);
  // Some Android devices have pages of 16 KB, to which each segment and the end of RELRO must be aligned.
  if (isAndroid(cpu))
    arguments.insert(arguments.end(), {"-zmax-page-size=16384", "-zcommon-page-size=16384"});
  return link.run(std::move(arguments));
}

std::string linkObject(const std::vector<ModuleVariant>& variants, const std::string& alias) {
  const std::string object = Link(variants).run({
      "--relocatable",
      "--force-group-allocation",  // Or a program would keep one module's inline functions for all of them.
  });
  return exportOnly(object, KILN_ENTRY_POINT, alias);
}

std::vector<std::string> neededLibraries(const Target& target) {
  std::vector<std::string> names;
  if (target.cpu.isBareMetal()) return names;
  for (const auto& library : systemLibraries(target.cpu)) names.push_back(library.first);
  if (target.device == Device::Cuda) names.emplace_back("libcuda.so.1");
  if (target.device == Device::OpenCl)
    names.emplace_back(isAndroid(target.cpu) ? "libOpenCL.so" : "libOpenCL.so.1");
  return names;
}

}  // namespace kiln
