#pragma once

#include "lib/runtime/format.h"

namespace kiln::runtime {

/// LLVM's name for an extension that `variant` needs and this processor or system lacks, or null.
const char* missingFeature(const format::Header& variant);

}  // namespace kiln::runtime
