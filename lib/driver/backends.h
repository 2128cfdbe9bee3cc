#pragma once

#include <memory>

#include "lib/driver/options.h"
#include "lib/kernel/backend.h"

namespace kiln {

Target targetOf(const CompileOptions& options);
std::unique_ptr<Backend> makeBackend(const CompileOptions& options);

}  // namespace kiln
