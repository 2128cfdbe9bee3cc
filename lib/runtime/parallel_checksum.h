#pragma once

#include "lib/runtime/system.h"

namespace kiln::runtime {

/// format::weightsChecksum of the bytes, on at most `threads` threads, or for 0 on all usable cores.
uint64_t parallelChecksum(Span<const char> bytes, int threads);

}  // namespace kiln::runtime
