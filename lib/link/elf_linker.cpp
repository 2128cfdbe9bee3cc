// Shared libraries and objects for Linux and Android.
#include <llvm/BinaryFormat/ELF.h>
#include <llvm/InterfaceStub/ELFObjHandler.h>
#include <llvm/InterfaceStub/IFSStub.h>

#include <array>
#include <map>

#include "kiln/module.h"
#include "lib/link/archive.h"
#include "lib/link/capture.h"
#include "lib/link/elf_envelope.h"
#include "lib/link/linker.h"
#include "lib/link/lld_run.h"
#include "lib/support/error.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

// What lib/runtime takes from the C library. A stub's symbols have no version, so none of these may be a
// function whose versions in glibc differ in meaning.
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

/// Adds the job's objects to `run`, and links.
std::string linkWith(LldRun& run, const LinkJob& job, std::vector<std::string> arguments) {
  for (size_t i = 0; i < job.objects.size(); ++i)
    writeFile(run.addInput(fmt::format("object{}.o", i)), job.objects[i]);
  arguments.insert(arguments.begin(), {"ld.lld", "--threads=1"});  // There is too little work for more.
  return run.link(std::move(arguments), "--output=", "module");
}

Library libraryOf(std::string bytes) {
  FunctionPositions functions = ObjectFile(bytes).functionPositions();
  return {std::move(bytes), std::move(functions), envelopInElf};
}

Library linkShared(const LinkJob& job) {
  const auto& [cpu, objects, alias, soname] = job;
  LldRun run;
  writeFile(run.addInput("payload.ld"),
            fmt::format("SECTIONS {{ {0} ALIGN({1}) : {{ *({0}) }} }} INSERT AFTER .bss;", kElfPayloadSection,
                        kHugePage));
  for (const auto& [library, functions] : systemLibraries(cpu)) {
    const std::string pipe = run.scratchFile(library + ".pipe");
    writeFile(run.addInput(library), captureOutput(pipe, [&] { writeStub(pipe, library, functions, cpu); }));
  }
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
  return libraryOf(linkWith(run, job, std::move(arguments)));
}

Library linkObject(const LinkJob& job) {
  LldRun run;
  // Without the second flag, a program would keep one module's inline functions for all of them.
  const std::string object = linkWith(run, job, {"--relocatable", "--force-group-allocation"});
  return libraryOf(exportOnly(object, KILN_ENTRY_POINT, job.alias));
}

std::vector<std::string> neededLibraries(const Target& target) {
  std::vector<std::string> names;
  for (const auto& library : systemLibraries(target.cpu)) names.push_back(library.first);
  if (target.device == Device::Cuda) names.emplace_back("libcuda.so.1");
  if (target.device == Device::OpenCl)
    names.emplace_back(isAndroid(target.cpu) ? "libOpenCL.so" : "libOpenCL.so.1");
  return names;
}

}  // namespace

const Linker kElfLinker = {linkShared, linkObject, neededLibraries};

}  // namespace kiln
