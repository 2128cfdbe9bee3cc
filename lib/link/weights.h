// Lays out the constants of a module's plans.
#pragma once

#include <string_view>
#include <unordered_map>

#include "lib/link/module_writer.h"

namespace kiln {

/// Refers to the plans' tensors. Equal ones share their place, within a plan and across plans.
class Weights {
 public:
  explicit Weights(const std::vector<ModuleVariant>& variants);

  /// For weights that the module maps from a file.
  void addFingerprint();

  int64_t bytes() const { return bytes_; }
  int64_t offsetOf(const Tensor& constant) const { return offsets_.at(constant.bytes()); }
  /// Follows the weights in such a file, and ties them to their module.
  const std::string& fingerprint() const { return fingerprint_; }
  uint64_t checksum() const { return checksum_; }
  /// What to write, in order.
  std::vector<std::string_view> pieces() const;

 private:
  std::vector<std::string_view> contents_;
  std::unordered_map<const std::byte*, int64_t> offsets_;
  int64_t bytes_ = 0;
  uint64_t checksum_ = 0;
  std::string fingerprint_;
};

/// Whether the file has the size and the ending of separate weights, of this release or an earlier one.
bool looksLikeWeights(const std::string& path);

}  // namespace kiln
