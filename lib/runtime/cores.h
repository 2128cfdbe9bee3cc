// How many threads this process can keep busy.
#pragma once

#include <stdint.h>

namespace kiln::runtime {

/// The hardware threads that the affinity mask and the cgroup's quota allow.
int usableThreads();
/// The same, counting the threads of one core once: a second one gains nothing on kernels that fill the
/// multipliers, and halves their caches.
int usableCores();

/// `count`, or less if the cgroup may not keep that many busy.
int withinQuota(int64_t count);

constexpr int kMaskWords = 128;
/// The cores behind the processors in `mask`, as the sysfs under `root` describes them.
int coresAmong(const uint64_t* mask, int words, const char* root);

}  // namespace kiln::runtime
