#pragma once

#include "lib/link/module_writer.h"

namespace kiln {

/// A module's metadata, as JSON. docs/deployment.md lists its fields.
std::string describeModule(const Plan& plan, const Target& target, const ModuleOptions& options,
                           int64_t weightBytes);

}  // namespace kiln
