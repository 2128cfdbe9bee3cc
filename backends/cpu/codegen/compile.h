#pragma once

#include "lib/cache/kernel_cache.h"
#include "lib/kernel/backend.h"

namespace kiln::cpu {

/// Compiles kernels to ELF objects, on all cores. The bytes do not depend on how many there are.
DeviceCode compileKernels(const std::vector<Function>& kernels, const CpuSpec& cpu, const KernelCache& cache,
                          const DumpFile& dump);

}  // namespace kiln::cpu
