#include "lib/link/weights.h"

#include <filesystem>

#include "lib/cache/sha256.h"
#include "lib/link/table_writer.h"
#include "lib/runtime/weights_checksum.h"
#include "lib/support/file.h"

namespace kiln {
namespace {

std::string_view contentsOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes()), static_cast<size_t>(tensor.byteSize())};
}

/// Reads only the start, since weights are large and seldom start alike.
struct HashOfStart {
  size_t operator()(std::string_view bytes) const {
    constexpr size_t kHashedBytes = 4096;
    return std::hash<std::string_view>()(bytes.substr(0, kHashedBytes)) ^ bytes.size();
  }
};

/// Each is followed by zeros, up to its alignment.
uint64_t checksumOf(const std::vector<std::string_view>& tensors) {
  uint64_t checksum = 0;
  int64_t offset = 0;
  for (const std::string_view contents : tensors) {
    const int64_t whole = std::ssize(contents) / format::kAlignment * format::kAlignment;
    std::string tail(contents.substr(whole));
    tail.resize(alignStorage(std::ssize(tail)));
    checksum += format::weightsChecksum(contents.data(), whole, offset) +
                format::weightsChecksum(tail.data(), std::ssize(tail), offset + whole);
    offset += whole + std::ssize(tail);
  }
  return checksum;
}

}  // namespace

Weights::Weights(const std::vector<ModuleVariant>& variants) {
  std::unordered_map<std::string_view, int64_t, HashOfStart> places;
  // Those of images come last, so that a device's buffer can leave them out.
  for (const bool inImages : {false, true}) {
    for (const ModuleVariant& variant : variants) {
      for (const Storage& storage : variant.plan.storages) {
        if (storage.kind != Storage::Kind::Constant || storage.image.has_value() != inImages) continue;
        if (offsets_.contains(storage.constant.bytes())) continue;
        const auto [place, isNew] = places.try_emplace(contentsOf(storage.constant), bytes_);
        offsets_[storage.constant.bytes()] = place->second;
        if (!isNew) continue;
        contents_.push_back(contentsOf(storage.constant));
        bytes_ += alignStorage(storage.constant.byteSize());
      }
    }
  }
  checksum_ = checksumOf(contents_);
}

void Weights::addFingerprint() { fingerprint_ = sha256(pieces()); }

std::vector<std::string_view> Weights::pieces() const {
  static constexpr char kZeros[format::kAlignment] = {};
  std::vector<std::string_view> all;
  for (const std::string_view contents : contents_) {
    all.push_back(contents);
    all.emplace_back(kZeros, alignStorage(std::ssize(contents)) - contents.size());
  }
  all.push_back(fingerprint_);
  return all;
}

bool looksLikeWeights(const std::string& path) {
  using format::kFingerprintBytes;
  std::error_code error;
  const std::string ending = peekFile(path, -kFingerprintBytes, kFingerprintBytes);
  return std::filesystem::file_size(path, error) % format::kAlignment == kFingerprintBytes &&
         ending.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace kiln
