// The work of one block of a GPU kernel, counted in its loop IR as if no mask were ever false.
#pragma once

#include <unordered_map>

#include "lib/ir/loop.h"
#include "lib/target/launch_cost.h"

namespace kiln {

struct CountedWork {
  BlockWork work;  ///< But for its bytes from the cache.
  /// For each Global buffer: what all threads access, and what is left once a warp's threads have shared.
  std::unordered_map<Buffer, double> accessedBytes, requestedBytes;
};

CountedWork countWork(const Function& function);

}  // namespace kiln
