#include "lib/module/integrity.h"

#include <filesystem>

#include "lib/module/migrations.h"
#include "lib/module/module_file.h"
#include "lib/object/object_file.h"
#include "lib/runtime/checksum.h"
#include "lib/support/error.h"
#include "lib/support/protected_files.h"

namespace kiln {
namespace {

Checked verifyWeightsFile(const std::string& modulePath, uint64_t bytes, const format::Checksums& sums) {
  std::string mismatch;
  for (const std::string& path : weightsFilesBeside(modulePath)) {
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    if (error) continue;
    if (size == bytes + format::kFingerprintBytes &&
        weightsChecksumFor(sums, MappedFile(path).bytes().substr(0, bytes)) == sums.weights) {
      return Checked::Everything;
    }
    mismatch = path;
  }
  if (mismatch.empty()) return Checked::AllButMissingWeights;
  fail(
      "'{}' does not match its checksum: it is damaged, cut short or belongs to another module; copy or "
      "compile it again",
      mismatch);
}

void requireMatch(const char* part, bool matches) {
  if (!matches) fail("the module is damaged: its {} not match the checksum; copy or compile it again", part);
}

}  // namespace

bool isKilnLibrary(const std::string& path) try {
  const MappedFile file(path);
  const ObjectFile object(file.bytes());
  // Firmware has no payload.
  if (object.isForMicrocontroller()) return object.memberName() == "model.o";
  const ModuleFile module(path);
  return true;
} catch (const UserError&) {
  return false;
}

Checked verifyChecksums(const std::string& path) {
  return withContext(path, [&] {
    const ModuleFile file(path);
    noteInput(path);
    if (!file.checksums()) return Checked::Nothing;
    const format::Checksums& sums = *file.checksums();
    const int64_t coveredBytes = std::ssize(file.tables()) - int64_t{sizeof(sums.tables)};
    requireMatch("tables do",
                 format::Checksum().add(file.tables().data(), coveredBytes).value() == sums.tables);
    requireMatch("code does", ObjectFile(file.bytes()).codeChecksum() == sums.code);
    if (!file.weights()) return verifyWeightsFile(path, file.weightBytes(), sums);
    requireMatch("weights do", weightsChecksumFor(sums, *file.weights()) == sums.weights);
    return Checked::Everything;
  });
}

}  // namespace kiln
