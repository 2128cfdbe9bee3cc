// DLLs and objects for Windows.
#include "kiln/module.h"
#include "lib/link/coff_envelope.h"
#include "lib/link/coff_merge.h"
#include "lib/link/import_library.h"
#include "lib/link/linker.h"
#include "lib/link/lld_run.h"
#include "lib/support/error.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

constexpr const char* kSystemLibrary = "kernel32.dll";

Library linkShared(const LinkJob& job) {
  const MergedObject merged = mergeCoff(job.objects, KILN_ENTRY_POINT, job.alias);
  LldRun run;
  writeFile(run.addInput("module.obj"), merged.bytes);
  writeFile(run.addInput("kernel32.lib"), importLibrary(kSystemLibrary, merged.imports));
  std::vector<std::string> arguments = {
      "lld-link",
      "-lldignoreenv",  // The variables LINK and LIB must not change a module.
      "-threads:1",     // There is too little work for more.
      "-dll",
      "-machine:x64",
      "-noentry",  // Nothing runs under the loader's lock.
      "-nodefaultlib",
      "-noimplib",
      "-timestamp:0",
      "-filealign:4096",  // Sections then lie in the file as in memory, and can be mapped from it.
      "-export:" + job.alias,
  };
  if (job.alias != KILN_ENTRY_POINT)
    arguments.push_back(fmt::format("-export:{}={}", KILN_ENTRY_POINT, job.alias));
  // A DLL's table of exports takes the name of its file, and MinGW links a program by that.
  return {run.link(std::move(arguments), "-out:", job.soname), ObjectFile(merged.bytes).functionPositions(),
          envelopInDll};
}

Library linkObject(const LinkJob& job) {
  std::string bytes = mergeCoff(job.objects, KILN_ENTRY_POINT, job.alias).bytes;
  FunctionPositions functions = ObjectFile(bytes).functionPositions();
  return {std::move(bytes), std::move(functions), envelopInCoffObject};
}

std::vector<std::string> neededLibraries(const Target& target) {
  switch (target.device) {
    case Device::Cpu: return {kSystemLibrary};
    case Device::Cuda: return {kSystemLibrary, "nvcuda.dll"};
    case Device::OpenCl: return {kSystemLibrary, "OpenCL.dll"};
  }
  bug("target {} has no driver", target.name);
}

}  // namespace

const Linker kCoffLinker = {linkShared, linkObject, neededLibraries};

}  // namespace kiln
