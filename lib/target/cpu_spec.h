// What Kiln knows about processors, taken from LLVM's tables.
#pragma once

#include "lib/target/target.h"

namespace kiln {

/// This machine, running `threads` threads, or by default one on each core that its cgroup's quota allows.
CpuSpec hostCpu(int threads = 0);
/// The oldest processor of the host's family.
CpuSpec baselineCpu();
CpuSpec cortexM7();
/// `name` is an LLVM CPU name, or "aarch64" or "x86-64" for the oldest of that family. An AArch64 name
/// may end in "-android".
CpuSpec namedCpu(const std::string& name);

}  // namespace kiln
