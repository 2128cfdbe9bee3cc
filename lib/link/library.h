// A linked library or object, whose placeholder is moved to the end of the file and grown to hold the
// payload. Weights thus go from the plan's tensors straight to the disk, and no linker limit applies to them.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "lib/runtime/format.h"

namespace kiln {

/// Where each function lies in memory, in bytes from the runtime's `kiln_code_origin`.
using FunctionPositions = std::unordered_map<std::string, int64_t>;

class Library {
 public:
  static constexpr int64_t kHugePage = 2 << 20;

  explicit Library(std::string bytes) : bytes_(std::move(bytes)) {}

  const std::string& bytes() const { return bytes_; }
  FunctionPositions functionPositions();
  /// Where the code and the read-only data will lie, from the payload. None in an object, which a linker
  /// changes.
  std::vector<format::Table<char>> codeSections();
  uint64_t codeChecksum();
  /// Pads the bytes to where the payload must follow.
  void makeRoomForPayload(int64_t payloadBytes);

 private:
  std::string bytes_;
};

}  // namespace kiln
