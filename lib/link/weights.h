// Lays out the constants of a module's plans.
#pragma once

#include <string_view>
#include <unordered_map>

#include "lib/link/module_writer.h"

namespace kiln {

/// Refers to the plans' tensors. Equal ones share their place, within a plan and across plans.
class Weights {
 public:
  Weights(const std::vector<ModuleVariant>& variants, bool isSeparate);

  int64_t bytes() const { return bytes_; }
  int64_t offsetOf(const Tensor& constant) const;
  /// Ends a separate file, and ties it to its module. Empty for weights inside the module.
  const std::string& fingerprint() const { return fingerprint_; }
  /// What to write, in order.
  std::vector<std::string_view> pieces() const;

 private:
  /// Reads only the start, since weights are large and seldom start alike.
  struct Hash {
    size_t operator()(std::string_view bytes) const;
  };

  std::vector<std::string_view> contents_;
  std::unordered_map<std::string_view, int64_t, Hash> offsets_;
  int64_t bytes_ = 0;
  std::string fingerprint_;
};

}  // namespace kiln
