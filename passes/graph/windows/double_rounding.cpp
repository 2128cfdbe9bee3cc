// A double x has a last place, or ulp, of leadingBit(x) / 2^52. An operation gives the double nearest to its
// exact result. So an error in an operand shows in the result only if it moves that by more than half an ulp.
#include "passes/graph/windows/double_rounding.h"

#include <cmath>

namespace kiln {
namespace {

constexpr int kFractionBits = 52;

/// The largest power of two that is at most `x`, and at least 1.
Expr leadingBit(Expr x) {
  Expr bit = 1;
  for (const int shift : {16, 8, 4, 2, 1}) {
    const Expr higher = bit * (int64_t{1} << shift);
    bit = abbreviated(select(higher <= x, higher, bit));
  }
  return bit;
}

/// By what share of itself the double `window * step` lies below the exact product.
long double relativeShortfall(int64_t window, Fraction step) {
  const auto denominator = static_cast<double>(step.denominator);
  const double product = static_cast<double>(window) * (static_cast<double>(step.numerator) / denominator);
  // An FMA rounds once, so it finds this small difference exactly.
  const double shortfall = std::fma(-product, denominator, static_cast<double>(window * step.numerator));
  return shortfall / (1.0L * product * denominator);
}

/// Whether a whole number that grows by `share` of itself becomes another double.
Expr survivesRounding(Expr whole, long double share) {
  // whole * share > ulp / 2, which is: whole / leadingBit(whole) > threshold. That mantissa is below 2.
  const long double threshold = share > 0 ? std::ldexp(1 / share, -kFractionBits - 1) : 2;
  if (threshold >= 2) return false;
  constexpr int64_t kScale = 1 << 24;  // It keeps as many bits of the threshold as `whole` can have.
  return whole * kScale > leadingBit(whole) * static_cast<int64_t>(threshold * kScale);
}

/// How far the double `length / parts` lies above the exact quotient, in units of 2^-52 / parts.
Expr quotientError(Expr length, Expr parts) {
  const Expr bit = leadingBit(abbreviated(length / parts));
  // The remainder of length / ulp, divided by parts. The factors are reduced first, so as not to overflow.
  const Expr remainder = abbreviated((int64_t{1} << kFractionBits) / bit % parts * (length % parts) % parts);
  const Expr roundsUp = remainder * 2 > parts;
  return abbreviated(select(roundsUp, parts - remainder, -remainder)) * bit;
}

}  // namespace

Expr ceilOfQuotient(Expr length, int64_t window, Fraction step) {
  const Expr dividend = length * step.denominator, divisor = window * step.numerator;
  const Expr exact = abbreviated(ceilDiv(dividend, divisor));
  // A divisor that is too small lifts a whole quotient, and the ceiling then takes the next number.
  const Expr isLifted = eq(dividend % divisor, 0) && survivesRounding(exact, relativeShortfall(window, step));
  return abbreviated(exact + select(isLifted, 1, 0));
}

Expr roundedMultiple(Expr length, Expr parts, Expr index) {
  const Expr whole = abbreviated(index * length / parts), twiceTheRest = index * length % parts * 2;
  // The product's error and its ulp, in the units of quotientError.
  const Expr error = index * quotientError(length, parts), ulp = parts * leadingBit(whole);
  const Expr isAboveHalf = error * 2 > ulp, isBelowHalf = error * 2 < -ulp;
  const Expr halfGoesUp = isAboveHalf || (!isBelowHalf && eq(whole % 2, 1));
  return whole + abbreviated(select(twiceTheRest > parts || (eq(twiceTheRest, parts) && halfGoesUp), 1, 0));
}

}  // namespace kiln
