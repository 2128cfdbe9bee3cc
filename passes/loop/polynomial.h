// Polynomial approximations, fitted when Kiln first needs them rather than copied from tables.
#pragma once

#include <vector>

#include "lib/ir/expr.h"

namespace kiln {

/// A function on an interval, as one polynomial good to F32's precision and one good to F64's.
class Approximation {
 public:
  Approximation(long double (*function)(long double), long double low, long double high, int singleDegree,
                int doubleDegree);

  Expr operator()(Expr x) const;

 private:
  double origin_;
  std::vector<double> single_, double_;  ///< Coefficients in x - origin, lowest first.
};

/// A function on 0 to `high` as a quotient of polynomials, for F32. The two evaluate side by side, so this is
/// about twice as quick as reducing the argument first.
class RationalApproximation {
 public:
  RationalApproximation(long double (*function)(long double), long double high, int numeratorDegree,
                        int denominatorDegree);

  Expr operator()(Expr x) const;

 private:
  std::vector<double> numerator_, denominator_;
};

}  // namespace kiln
