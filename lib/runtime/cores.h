// What Linux's sysfs and cgroups say of the cores that a process can keep busy.
#pragma once

#include <stdint.h>

namespace kiln::runtime {

/// `count`, or less if the cgroup may not keep that many busy.
int withinQuota(int64_t count);

constexpr int kMaskWords = 128;
/// The cores behind the processors in `mask`, as the sysfs under `root` describes them.
int coresAmong(const uint64_t* mask, int words, const char* root);

}  // namespace kiln::runtime
