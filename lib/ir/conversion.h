// Conversions between every DType, in terms of the few that backends know.
#pragma once

#include "lib/ir/expr.h"

namespace kiln {

/// The element type of a buffer that holds `dtype`.
DType storageType(DType dtype);
/// Between an element as stored and its value in computeType(dtype).
Expr fromStorage(Expr stored, DType dtype);
Expr toStorage(Expr value, DType dtype);

/// `value` rounded or wrapped to `dtype`, in computeType(dtype). Defined for every value: see ops::cast.
Expr convert(Expr value, DType dtype, bool saturate = false);

/// Between a narrow float's code, as U32, and F32, in integer arithmetic.
Expr decodeNarrowFloat(DType dtype, Expr code);
Expr encodeNarrowFloat(DType dtype, Expr value, bool saturate);

}  // namespace kiln
