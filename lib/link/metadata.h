#pragma once

#include "lib/link/weights.h"

namespace kiln {

/// Each variant's metadata, as JSON. docs/deployment.md lists its fields.
std::vector<std::string> describeVariants(const std::vector<ModuleVariant>& variants,
                                          const ModuleOptions& options, const Weights& weights);

}  // namespace kiln
