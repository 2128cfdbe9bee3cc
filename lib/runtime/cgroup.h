// The share of the processor that Linux's control groups allow this process.
#pragma once

#include <stdint.h>

namespace kiln::runtime {

/// The cores that the process may keep busy, or 0 for any number: the least quota of its group and of those
/// above it, in either version of cgroups. `root` goes before each path.
int64_t coreQuota(const char* root);

}  // namespace kiln::runtime
