#pragma once

#include "lib/cache/kernel_cache.h"
#include "lib/kernel/backend.h"
#include "lib/kernel/plan.h"

namespace kiln::cpu {

/// Compiles kernels to objects for the CPU's system, on all cores. The bytes do not depend on how many there
/// are.
DeviceCode compileKernels(const std::vector<Function>& kernels, const CpuSpec& cpu, const KernelCache& cache,
                          const DumpFile& dump);

/// Compiles a whole plan to one object, whose only global symbol is `entry`.
DeviceImage compileFirmware(const Plan& plan, const std::string& entry, const CpuSpec& cpu,
                            const DumpFile& dump);

}  // namespace kiln::cpu
