#pragma once

#include <memory>

#include "lib/cache/kernel_cache.h"
#include "lib/kernel/backend.h"

namespace kiln {

std::unique_ptr<Backend> makeCpuBackend(const Target& target, KernelCache cache);

}  // namespace kiln
