#include "lib/link/module_writer.h"

#include <filesystem>

#include "lib/link/c_header.h"
#include "lib/link/library.h"
#include "lib/link/linker.h"
#include "lib/link/metadata.h"
#include "lib/link/payload.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

void writePadded(AtomicFile& file, std::string_view bytes, int64_t paddedSize) {
  file.write(bytes);
  file.write(std::string(paddedSize - bytes.size(), '\0'));
}

void writeWeights(AtomicFile& file, const Weights& weights) {
  for (const Tensor& tensor : weights.tensors) {
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes()), tensor.byteSize());
    writePadded(file, bytes, alignStorage(tensor.byteSize()));
  }
}

}  // namespace

void writeModule(const Plan& plan, const DeviceCode& code, const Target& target, const ModuleOptions& options,
                 const std::string& path) {
  const std::string prefix = toIdentifier(options.name);
  const std::filesystem::path headerPath = std::filesystem::path(path).replace_extension(".h");
  if (options.writeHeader && headerPath == path)
    fail("'{}' is the name of the module's header; end it in .so", path);
  AtomicFile file(path);

  Library library(linkLibrary(code, target, prefix + "_api"));
  const Weights weights = layOutWeights(plan);
  const std::string tables = encodeTables(plan, code, target, weights, library.functionPositions(),
                                          describeModule(plan, target, options, weights.bytes));
  const int64_t payloadOffset = library.makeRoomForPayload(std::ssize(tables) + weights.bytes);
  writePadded(file, library.bytes(), payloadOffset);
  file.write(tables);
  writeWeights(file, weights);

  // A module sent to /dev/null or a pipe has no folder for a header.
  std::error_code ignored;
  if (options.writeHeader && !std::filesystem::is_other(path, ignored))
    writeFile(headerPath, cHeader(plan, target, prefix));
  file.commit();
}

}  // namespace kiln
