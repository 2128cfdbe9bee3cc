// Encodes plans as the tables of lib/runtime/format.h, which the weights follow.
#pragma once

#include "lib/link/library.h"
#include "lib/link/weights.h"

namespace kiln {

/// `metadata` has an entry for each variant.
std::string encodeTables(const std::vector<ModuleVariant>& variants, const Weights& weights,
                         const Library& library, const std::vector<std::string>& metadata,
                         int64_t weightsOffsetInFile = 0);

}  // namespace kiln
