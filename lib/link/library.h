// A linked library or object, with a placeholder for its payload. Its bytes are then put around the payload,
// so weights go from the plan's tensors straight to the disk, and no linker limit applies to them.
#pragma once

#include <cstdint>
#include <string>

#include "lib/object/object_file.h"

namespace kiln {

/// What a file holds on either side of its payload.
struct Envelope {
  std::string before, after;
};

struct Library {
  std::string bytes;
  FunctionPositions functions;
  /// Grows the placeholder in a copy of `bytes`.
  Envelope (*envelop)(std::string bytes, int64_t payloadBytes);
};

}  // namespace kiln
