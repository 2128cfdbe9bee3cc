#include "lib/module/module_file.h"

#include <algorithm>
#include <cstring>

#include "lib/module/migrations.h"
#include "lib/runtime/weights_places.h"
#include "lib/support/error.h"
#include "lib/support/file.h"

namespace kiln {
namespace {

constexpr std::string_view kArchiveMagic = "!<arch>\n";
constexpr std::string_view kLibraryMagics[] = {"\177ELF", "MZ", kArchiveMagic};

/// What the payload of every format starts with.
struct Preamble {
  uint64_t magic;
  int64_t version;
  format::Text metadata;
};
static_assert(offsetof(Preamble, metadata) == offsetof(format::Header, metadata));

[[noreturn]] void refuseForeignFile(std::string_view orElse = "") {
  fail("this is not a Kiln module{}; `kiln compile` makes one from an ONNX model", orElse);
}

std::string_view partOf(std::string_view bytes, uint64_t offset, uint64_t count) {
  if (offset > bytes.size() || count > bytes.size() - offset)
    fail("the module is cut short or damaged; copy or compile it again");
  return bytes.substr(offset, count);
}

template <typename T>
T valueAt(std::string_view bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, partOf(bytes, offset, sizeof(T)).data(), sizeof(T));
  return value;
}

/// The magic number alone may be a constant of some program. A payload's leads to the start of its metadata.
bool startsPayload(std::string_view rest) {
  if (rest.size() < sizeof(Preamble)) return false;
  const auto metadata = static_cast<uint64_t>(valueAt<Preamble>(rest, 0).metadata.position);
  return metadata >= sizeof(Preamble) && metadata < rest.size() && rest[metadata] == '{';
}

/// From the payload's start to the file's end.
std::string_view findPayload(std::string_view file) {
  const std::string_view magic(reinterpret_cast<const char*>(&format::kMagic), sizeof(format::kMagic));
  for (size_t at = file.find(magic); at != std::string_view::npos; at = file.find(magic, at + 1)) {
    if (startsPayload(file.substr(at))) return file.substr(at);
  }
  refuseForeignFile(", or it is cut short");
}

}  // namespace

ModuleFile::ModuleFile(const std::string& path) : file_(path) {
  if (!looksLikeModule(path)) refuseForeignFile();
  const std::string_view payload = findPayload(bytes());
  const auto preamble = valueAt<Preamble>(payload, 0);
  if (preamble.version != format::kVersion) {
    fail("the module has format version {}, and this Kiln reads version {}; use a newer Kiln",
         preamble.version, format::kVersion);
  }
  metadata_ = partOf(payload, preamble.metadata.position, preamble.metadata.count);
  // The metadata is the first thing after the header.
  const auto [header, hasChecksums] = migrateHeader(payload.substr(0, preamble.metadata.position));
  // Such a payload is that of a static library, which something else has linked.
  if (hasChecksums && header.codeSections.count == 0 && !isStaticLibrary(path)) refuseForeignFile();
  tables_ = partOf(payload, 0, header.weights.position);
  if (hasChecksums)
    checksums_ = valueAt<format::Checksums>(tables_, tables_.size() - sizeof(format::Checksums));
  weightBytes_ = header.weights.count;
  if (header.weightsFingerprint.count == 0) weights_ = partOf(payload, tables_.size(), weightBytes_);
  if (header.weightsOffsetInFile > 0) {
    weights_ = partOf(bytes(), header.weightsOffsetInFile, weightBytes_);
    partOf(bytes(), header.weightsOffsetInFile + weightBytes_, format::kFingerprintBytes);
  }
}

bool isStaticLibrary(const std::string& path) { return fileStartsWith(path, kArchiveMagic); }

bool looksLikeModule(const std::string& path) {
  return std::ranges::any_of(kLibraryMagics,
                             [&](std::string_view magic) { return fileStartsWith(path, magic); });
}

std::vector<std::string> weightsFilesBeside(const std::string& modulePath) {
  const runtime::WeightsPlaces places(modulePath.c_str());
  std::vector<std::string> paths;
  for (int i = 0; i < places.count; ++i) paths.emplace_back(places.paths[i].text);
  return paths;
}

}  // namespace kiln
