// nnU-Net places its windows in doubles, and a module's host side has only integers. The two disagree only
// where an exact result is a whole number or a half, and the rounding of a double tips it to one side. That
// adds or moves a window, and so changes the logits. These functions give the results that doubles do.
#pragma once

#include "lib/ir/expr.h"

namespace kiln {

struct Fraction {
  int64_t numerator, denominator;
};

/// ceil(length / (window * step)), for a `length` below 2^24.
///
/// 63 / (90 * 0.7) is exactly 1. In doubles the divisor is 62.99999999999999, and the result is 2.
Expr ceilOfQuotient(Expr length, int64_t window, Fraction step);

/// length / parts * index, rounded to the nearest whole number and from a half to the even one.
///
/// 7 / 6 * 3 is exactly 3.5, which would round to 4. Doubles round the quotient first, and for some lengths
/// the product then lies just beside the half, and rounds the other way.
Expr roundedMultiple(Expr length, Expr parts, Expr index);

}  // namespace kiln
