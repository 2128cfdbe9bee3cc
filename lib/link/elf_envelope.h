#pragma once

#include "lib/link/library.h"

namespace kiln {

/// The alignment in memory of a shared library's payload.
constexpr int64_t kHugePage = 2 << 20;

/// For an object, or a shared library whose last segment is the placeholder. The payload ends the file.
Envelope envelopInElf(std::string bytes, int64_t payloadBytes);

}  // namespace kiln
