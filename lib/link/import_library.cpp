#include "lib/link/import_library.h"

#include <llvm/Object/COFFImportFile.h>

#include "kiln/module.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/mapped_file.h"
#include "lib/support/signals.h"
#include "lib/support/temporary_folder.h"

namespace kiln {

std::string importLibrary(const std::string& dllName, const std::vector<std::string>& functions) {
  std::vector<llvm::object::COFFShortExport> exports;
  for (const std::string& function : functions) exports.push_back({.Name = function});
  const DeferredSignals untilTheFolderIsGone;
  const TemporaryFolder folder;
  const std::string path = folder.file("import.lib");
  if (llvm::Error error = llvm::object::writeImportLibrary(
          dllName, path, exports, llvm::COFF::IMAGE_FILE_MACHINE_AMD64, /*MinGW=*/false)) {
    fail("cannot write '{}': {}; free some room or set TMPDIR", path, llvm::toString(std::move(error)));
  }
  return std::string(MappedFile(path).bytes());
}

bool looksLikeImportLibrary(const std::string& path) {
  constexpr size_t kIndexBytes = 4096;
  return peekFile(path, 0, kIndexBytes).find("__imp_" KILN_ENTRY_POINT) != std::string::npos;
}

}  // namespace kiln
