#pragma once

#include <memory>

#include "lib/kernel/backend.h"

namespace kiln {

/// Writes the GPU schedules as OpenCL C 1.2, which the device's driver builds when a context is created.
std::unique_ptr<Backend> makeOpenClBackend(const Target& target);

}  // namespace kiln
