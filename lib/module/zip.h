// The ZIP archives that .npz files are, in memory, by way of libzip.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct zip;

namespace kiln {

constexpr std::string_view kZipMagic = "PK";

/// Unpacks only the members that it is asked for.
class ZipReader {
 public:
  /// `bytes` must outlive it.
  explicit ZipReader(std::string_view bytes);

  std::vector<std::string> names() const;
  std::string read(size_t member) const;

 private:
  std::unique_ptr<zip, void (*)(zip*)> archive_;
};

struct ZipMember {
  std::string name;
  std::vector<std::string_view> pieces;
};

/// Stores the members as they are, with no date. Of two with one name, the later stays.
void writeZip(const std::string& path, const std::vector<ZipMember>& members);

}  // namespace kiln
