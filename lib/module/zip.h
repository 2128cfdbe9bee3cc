// As much of the ZIP format as .npz needs: stored and deflated members of any size.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/support/file.h"

namespace kiln {

constexpr std::string_view kZipMagic = "PK";

struct ZipMember {
  std::string name;
  std::string bytes;
};

std::vector<ZipMember> parseZip(std::string_view archive);

class ZipWriter {
 public:
  explicit ZipWriter(const std::string& path) : file_(path) {}

  /// Stores a member whose bytes are `head` and then `body`.
  void add(std::string_view name, std::string_view head, std::string_view body);
  void commit();

 private:
  AtomicFile file_;
  std::string directory_;
  uint64_t written_ = 0, members_ = 0;
};

}  // namespace kiln
