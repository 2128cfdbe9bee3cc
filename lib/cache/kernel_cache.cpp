#include "lib/cache/kernel_cache.h"

#include <charconv>
#include <filesystem>
#include <optional>

#include "lib/cache/sha256.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

using Parts = KernelCache::Parts;

/// Each part as "SIZE:BYTES".
std::string pack(const Parts& parts) {
  std::string packed;
  for (const std::string& part : parts) packed += fmt::format("{}:{}", part.size(), part);
  return packed;
}

std::optional<Parts> unpack(std::string_view packed) {
  Parts parts;
  while (!packed.empty()) {
    size_t size = 0;
    const size_t start = std::from_chars(packed.begin(), packed.end(), size).ptr - packed.begin() + 1;
    if (start > packed.size() || size > packed.size() - start) return std::nullopt;
    parts.emplace_back(packed.substr(start, size));
    packed.remove_prefix(start + size);
  }
  return parts;
}

struct Entry {
  std::string name, path;

  /// It covers the name too, which rules out another entry's contents.
  std::string checksum(std::string_view packed) const { return sha256({name, packed}); }

  std::optional<Parts> load() const try {
    const std::string bytes = readFile(path);
    const std::string_view packed = std::string_view(bytes).substr(std::min(bytes.size(), kSha256Digits));
    return bytes.starts_with(checksum(packed)) ? unpack(packed) : std::nullopt;
  } catch (const UserError&) {
    return std::nullopt;
  }

  void store(const Parts& parts) const try {
    const std::string packed = pack(parts);
    std::remove(path.c_str());  // A damaged entry has been read, which protects it from being replaced.
    writeFile(path, checksum(packed) + packed);
  } catch (const UserError&) {  // A cache that is full or read-only still serves what it has.
  }
};

}  // namespace

KernelCache::KernelCache(std::string folder) : folder_(std::move(folder)) {
  std::error_code error;
  if (isOn()) std::filesystem::create_directories(folder_, error);
  if (error)
    fail("cannot create the cache '{}': {}; give --cache-dir another folder", folder_, error.message());
}

Parts KernelCache::remember(const Parts& key, const std::function<Parts()>& make) const {
  if (!isOn()) return make();
  const std::string name = sha256({pack(key)});
  const Entry entry{name, folder_ + "/" + name};
  if (std::optional<Parts> kept = entry.load()) return std::move(*kept);
  Parts made = make();
  entry.store(made);
  return made;
}

}  // namespace kiln
