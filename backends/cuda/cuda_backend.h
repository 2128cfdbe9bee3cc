#pragma once

#include <memory>

#include "lib/cache/kernel_cache.h"
#include "lib/kernel/backend.h"

namespace kiln {

/// Compiles the GPU schedules through NVRTC, to a cubin and PTX for each of the target's architectures.
std::unique_ptr<Backend> makeCudaBackend(Target target, KernelCache cache);

}  // namespace kiln
