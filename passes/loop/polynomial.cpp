// Interpolating at Chebyshev's nodes comes within a small factor of the best polynomial of a degree.
#include "passes/loop/polynomial.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kiln {
namespace {

using Real = long double;

Real chebyshevNode(Real low, Real high, int i, int count) {
  return (low + high) / 2 - (high - low) / 2 * std::cos(std::numbers::pi_v<Real> * (i + 0.5L) / count);
}

Expr horner(const std::vector<double>& coefficients, Expr x) {
  Expr sum = constant(x->dtype, coefficients.back());
  for (auto c = coefficients.rbegin() + 1; c != coefficients.rend(); ++c) sum = fma(sum, x, *c);
  return sum;
}

// Gauss-Jordan elimination. Each equation ends with its right-hand side.
std::vector<double> solve(std::vector<std::vector<Real>> equations) {
  for (size_t i = 0; i < equations.size(); ++i) {
    const auto pivot = std::ranges::max_element(equations.begin() + i, equations.end(), {},
                                                [&](const auto& row) { return std::fabs(row[i]); });
    std::swap(equations[i], *pivot);
    for (size_t other = 0; other < equations.size(); ++other) {
      const Real factor = other == i ? 0 : equations[other][i] / equations[i][i];
      for (size_t column = 0; column <= equations.size(); ++column)
        equations[other][column] -= factor * equations[i][column];
    }
  }
  std::vector<double> solution;
  for (const auto& row : equations)
    solution.push_back(static_cast<double>(row.back() / row[solution.size()]));
  return solution;
}

std::vector<double> fit(Real (*function)(Real), Real low, Real high, Real origin, int degree) {
  const int count = degree + 1;
  std::vector<Real> nodes;
  std::vector<Real> differences;
  for (int i = 0; i < count; ++i) {
    const Real x = chebyshevNode(low, high, i, count);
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
  return horner(x->dtype == DType::F32 ? single_ : double_, origin_ == 0 ? x : x - origin_);
}

RationalApproximation::RationalApproximation(Real (*function)(Real), Real high, int numeratorDegree,
                                             int denominatorDegree) {
  // At each node, P(x) - f(x) * (Q(x) - 1) = f(x).
  const int count = numeratorDegree + denominatorDegree + 1;
  std::vector<std::vector<Real>> equations(count);
  for (int i = 0; i < count; ++i) {
    const Real x = chebyshevNode(0, high, i, count);
    for (int power = 0; power <= numeratorDegree; ++power) equations[i].push_back(std::pow(x, power));
    for (int power = 1; power <= denominatorDegree; ++power)
      equations[i].push_back(-function(x) * std::pow(x, power));
    equations[i].push_back(function(x));
  }
  const std::vector<double> solution = solve(equations);
  numerator_.assign(solution.begin(), solution.begin() + numeratorDegree + 1);
  denominator_.assign(solution.begin() + numeratorDegree, solution.end());
  denominator_[0] = 1;
}

Expr RationalApproximation::operator()(Expr x) const {
  return horner(numerator_, x) / horner(denominator_, x);
}

}  // namespace kiln
