#pragma once

#include "lib/link/module_writer.h"

namespace kiln {

/// Each variant's metadata, as JSON. docs/deployment.md lists its fields.
std::vector<std::string> describeVariants(const std::vector<ModuleVariant>& variants,
                                          const ModuleOptions& options, int64_t weightBytes);

}  // namespace kiln
