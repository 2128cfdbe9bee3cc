#include "lib/link/linker.h"

#include <lld/Common/Driver.h>
#include <llvm/BinaryFormat/ELF.h>
#include <llvm/InterfaceStub/ELFObjHandler.h>
#include <llvm/InterfaceStub/IFSStub.h>

#include <array>
#include <mutex>

#include "kiln/module.h"
#include "lib/link/embedded.h"
#include "lib/link/library.h"
#include "lib/support/error.h"
#include "lib/support/file.h"

LLD_HAS_DRIVER(elf)

namespace kiln {
namespace {

// What lib/runtime/system.h declares. A stub's symbols have no version, so none of these may be a function
// whose versions in glibc differ in meaning.
constexpr std::array kLibcFunctions = {"calloc",         "clock_gettime", "dlopen", "dlsym",   "free",
                                       "getauxval",      "memcmp",        "memcpy", "memmove", "memset",
                                       "pthread_create", "pthread_join",  "strcmp", "syscall"};

void writeLibcStub(const std::string& path, const CpuSpec& cpu) {
  namespace ifs = llvm::ifs;
  ifs::IFSStub stub;
  stub.SoName = "libc.so.6";
  stub.Target.Arch = cpu.isX86() ? llvm::ELF::EM_X86_64 : llvm::ELF::EM_AARCH64;
  stub.Target.Endianness = ifs::IFSEndiannessType::Little;
  stub.Target.BitWidth = ifs::IFSBitWidthType::IFS64;
  for (const char* name : kLibcFunctions) {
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
  if (lld::lldMain(argv, stream, stream, {{lld::Gnu, &lld::elf::link}}).retCode == 0) return;
  if (log.find("No space left") != std::string::npos)
    fail("cannot link: the disk is full; free some room or set TMPDIR");
  bug("linking failed: {}", log);
}

}  // namespace

std::string linkLibrary(const DeviceCode& code, const Target& target, const std::string& alias) {
  const TemporaryFolder folder;
  std::vector<std::string> arguments = {
      "-shared",
      "-zdefs",                 // A kernel that needs more than the stub offers is a bug to find now.
      "-Bsymbolic",             // Every module defines the same entry point, and must reach its own.
      "-znow",                  // No symbol lookup in the middle of a run.
      "-znoexecstack",          // Loading must not make the host's stack executable.
      "--eh-frame-hdr",         // Lets profilers and debuggers unwind through a kernel.
      "--threads=1",            // There is too little work for more.
      "--no-mmap-output-file",  // A full disk is then an error and not a signal.
      fmt::format("--defsym={}={}", alias == KILN_ENTRY_POINT ? alias + "_" : alias, KILN_ENTRY_POINT),
      "--output=" + folder.file("module.so")};
  const auto addInput = [&](const std::string& name, std::string_view bytes) {
    writeFile(arguments.emplace_back(folder.file(name)), bytes);
  };
  addInput("payload.ld",
           fmt::format("SECTIONS {{ .kiln.payload ALIGN({}) : {{ *(.kiln.payload) }} }} INSERT AFTER .bss;",
                       Library::kHugePage));
  addInput("runtime.o", runtimeObject(target));
  for (size_t i = 0; i < code.size(); ++i) {
    if (code[i].format == DeviceImage::Format::Object) addInput(fmt::format("kernels{}.o", i), code[i].bytes);
  }
  writeLibcStub(arguments.emplace_back(folder.file("libc.so.6")), target.cpu);
  runLld(arguments);
  return readFile(folder.file("module.so"));
}

}  // namespace kiln
