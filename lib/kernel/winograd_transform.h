// Applying one of Winograd's matrices to a line of values, for any target.
#pragma once

#include "lib/graph/winograd.h"
#include "lib/ir/expr.h"

namespace kiln {

/// matrix * values, in few operations. Points come in ± pairs, so two rows (of the input transform) or two
/// columns (of the output transform) differ only in alternate signs, and share their even and odd sums.
Exprs applyMatrix(Matrix matrix, Exprs values);

}  // namespace kiln
