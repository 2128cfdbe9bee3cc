#pragma once

#include "lib/kernel/plan.h"
#include "lib/target/target.h"

namespace kiln {

/// A module's own header: include/kiln/module.h, and functions that start with `prefix` around its table.
std::string cHeader(const Plan& plan, const Target& target, const std::string& prefix);

}  // namespace kiln
