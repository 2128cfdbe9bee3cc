// Interpolating at Chebyshev's nodes comes within a small factor of the best polynomial of a degree.
#include "passes/loop/polynomial.h"

#include <cmath>
#include <numbers>

namespace kiln {
namespace {

using Real = long double;

std::vector<double> fit(Real (*function)(Real), Real low, Real high, Real origin, int degree) {
  const int count = degree + 1;
  std::vector<Real> nodes;
  std::vector<Real> differences;
  for (int i = 0; i < count; ++i) {
    const Real x =
        (low + high) / 2 - (high - low) / 2 * std::cos(std::numbers::pi_v<Real> * (i + 0.5L) / count);
    nodes.push_back(x - origin);
    differences.push_back(function(x));
  }
  for (int order = 1; order < count; ++order) {
    for (int i = degree; i >= order; --i)
      differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order]);
  }
  // Multiplies out Newton's form, innermost bracket first.
  std::vector<Real> coefficients(count, 0);
  for (int i = degree; i >= 0; --i) {
    for (int power = degree; power >= 0; --power) {
      coefficients[power] =
          (power > 0 ? coefficients[power - 1] : differences[i]) - nodes[i] * coefficients[power];
    }
  }
  return {coefficients.begin(), coefficients.end()};
}

}  // namespace

Approximation::Approximation(Real (*function)(Real), Real low, Real high, int singleDegree, int doubleDegree)
    : origin_(low > 0 ? static_cast<double>(low + high) / 2 : 0),
      single_(fit(function, low, high, origin_, singleDegree)),
      double_(fit(function, low, high, origin_, doubleDegree)) {}

Expr Approximation::operator()(Expr x) const {
  const std::vector<double>& coefficients = x->dtype == DType::F32 ? single_ : double_;
  if (origin_ != 0) x = x - origin_;
  Expr sum = constant(x->dtype, coefficients.back());
  for (auto c = coefficients.rbegin() + 1; c != coefficients.rend(); ++c) sum = fma(sum, x, *c);
  return sum;
}

}  // namespace kiln
