// Tensor data that lies in files beside the model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kiln::frontend {

struct ExternalData {
  std::string location;  ///< Relative to the model's folder.
  int64_t offset = 0;
  std::optional<int64_t> length;

  /// The file, for a model at `modelPath`. Nothing is checked.
  std::string pathFor(const std::string& modelPath) const;

  /// The file with its links resolved. Refuses one that lies neither under the model's folder nor under the
  /// folder that the model file resolves to, and one that lacks `bytes` bytes of data at the offset.
  std::string checkedPathFor(const std::string& modelPath, int64_t bytes) const;
};

void readRange(const std::string& path, int64_t offset, int64_t bytes, std::byte* destination);

/// What a file that starts with these bytes is, if it is something that people mistake for an ONNX model.
std::optional<std::string> recogniseForeignFile(std::string_view start);

}  // namespace kiln::frontend
