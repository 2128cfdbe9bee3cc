// Einstein summation, as transposes, sums and matrix products.
#pragma once

#include "lib/graph/builder.h"

namespace kiln::frontend {

Val einsum(std::string equation, const Vals& operands);

}  // namespace kiln::frontend
