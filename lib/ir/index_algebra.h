// The canonical form of Index arithmetic. Private to lib/ir: everyone else uses the operators of expr.h.
#pragma once

#include "lib/ir/expr.h"

namespace kiln::algebra {

/// Interns a node as it is, working out its lanes and range.
Expr intern(Op op, DType dtype, Exprs args, int64_t intValue = 0);

/// The one symbol that stands for `size`.
Expr symbolFor(Expr size);

Expr add(Expr a, Expr b);
Expr multiply(Expr a, Expr b);
Expr divide(Expr a, Expr b);
Expr modulo(Expr a, Expr b);

/// The Min or the Max of two indices.
Expr extreme(Op op, Expr a, Expr b);

/// Whether a <= b for every value of the variables. False means unknown.
bool provablyAtMost(Expr a, Expr b);

/// a <= b, decided if it can be, and rid of the lanes if they cannot change the answer.
Expr atMost(Expr a, Expr b);

int64_t floorDiv(int64_t a, int64_t b);
inline int64_t floorMod(int64_t a, int64_t b) { return b == 0 ? 0 : a - floorDiv(a, b) * b; }

}  // namespace kiln::algebra
