// The arithmetic that a plan really uses, which decides the error that `verify` and `tune` allow it.
#pragma once

#include "lib/kernel/plan.h"

namespace kiln {

/// The target's precision if any kernel takes up that offer, and otherwise fp32.
Precision precisionUsedBy(const Plan& plan, const Target& target);

}  // namespace kiln
