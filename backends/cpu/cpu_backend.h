#pragma once

#include <memory>

#include "lib/kernel/backend.h"

namespace kiln {

std::unique_ptr<Backend> makeCpuBackend(const Target& target);

}  // namespace kiln
