// Keeps what LLVM and NVRTC made of a piece of source, so that a later compile can skip them.
//
// An entry is a file named by the hash of its key. It appears whole or not at all, so parallel jobs need no
// lock, and it carries a checksum, so a damaged one is made again.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace kiln {

class KernelCache {
 public:
  using Parts = std::vector<std::string>;

  /// Creates the folder. With none, nothing is kept.
  explicit KernelCache(std::string folder = "");

  bool isOn() const { return !folder_.empty(); }
  /// What `make` returns, now or in an earlier call with this key. The key must hold all that decides it.
  Parts remember(const Parts& key, const std::function<Parts()>& make) const;

 private:
  std::string folder_;
};

}  // namespace kiln
