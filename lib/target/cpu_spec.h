// What Kiln knows about processors, taken from LLVM's tables.
#pragma once

#include "lib/target/target.h"

namespace kiln {

/// This machine, running `threads` threads, or by default one on each core that its cgroup's quota allows.
CpuSpec hostCpu(int threads = 0);
/// The oldest processor of the host's family.
CpuSpec baselineCpu();
CpuSpec cortexM7();
/// AMX code has run on no processor, so a target has it only if its --arch ends in this.
constexpr std::string_view kWithAmx = "+amx";
/// `name` is an LLVM CPU name, or "aarch64" or "x86-64" for the oldest of that family. It may end in
/// `kWithAmx`, or for AArch64 in "-android".
CpuSpec namedCpu(const std::string& name);

}  // namespace kiln
