// Cook-Toom: a product of polynomials is found by evaluating both at some points and interpolating.
// Correlation is its transpose. With M(x) the product of (x - p) over the finite points p, and the last point
// at infinity:
//   output[i][p] = p^i      weight[p][j] = p^j / M'(p)      input[p] = the coefficients of M(x) / (x - p)
#include "lib/graph/winograd.h"

#include <cmath>
#include <map>
#include <numeric>

#include "lib/support/error.h"

namespace kiln {
namespace {

struct Rational {
  int64_t numerator = 0;
  int64_t denominator = 1;

  Rational(int64_t n = 0, int64_t d = 1) : numerator(n / std::gcd(n, d)), denominator(d / std::gcd(n, d)) {}
  Rational operator*(Rational b) const { return {numerator * b.numerator, denominator * b.denominator}; }
  Rational operator/(Rational b) const { return *this * Rational(b.denominator, b.numerator); }
  Rational operator-(Rational b) const {
    return {numerator * b.denominator - b.numerator * denominator, denominator * b.denominator};
  }
  double toDouble() const { return static_cast<double>(numerator) / static_cast<double>(denominator); }
};

// Points near 1 in size and in ± pairs keep the error low and let the transforms share sums. All are exact in
// binary, so the input and output transforms hold no rounded constant.
std::vector<Rational> finitePoints(int64_t count) {
  std::vector<Rational> sizes = {1, 2, {1, 2}};
  if (count == 4 || count == 5) sizes = {{5, 8}, {3, 2}};
  std::vector<Rational> points;
  if (count % 2 == 1) points.emplace_back(0);
  for (int64_t i = 0; i < count / 2; ++i) points.insert(points.end(), {sizes[i], Rational(0) - sizes[i]});
  return points;
}

// The coefficients, lowest first and padded to `length`, of the product of (x - p) for each p but `skip`.
std::vector<double> productPolynomial(const std::vector<Rational>& points, size_t skip, size_t length) {
  std::vector<Rational> coefficients(length);
  coefficients[0] = 1;
  for (size_t p = 0; p < points.size(); ++p) {
    if (p == skip) continue;
    for (size_t i = length; i-- > 0;)
      coefficients[i] = (i > 0 ? coefficients[i - 1] : 0) - points[p] * coefficients[i];
  }
  std::vector<double> row;
  for (const Rational c : coefficients) row.push_back(c.toDouble());
  return row;
}

// The smallest whole numbers, which keep transformed values within 16 bits.
std::vector<Rational> wholePoints(int64_t count) {
  const std::vector<Rational> points = {0, 1, -1, 2, -2};
  return {points.begin(), points.begin() + count};
}

Rational slopeAt(const std::vector<Rational>& points, size_t p) {
  Rational slope = 1;
  for (size_t other = 0; other < points.size(); ++other) {
    if (other != p) slope = slope * (points[p] - points[other]);
  }
  return slope;
}

// With `whole`, the division by M'(p) moves from the weight to the output, over a common denominator.
WinogradMatrices derive(int64_t tile, int64_t taps, bool whole) {
  const size_t count = tile + taps - 1;
  const std::vector<Rational> points = (whole ? wholePoints : finitePoints)(static_cast<int64_t>(count) - 1);
  WinogradMatrices matrices{
      {}, Matrix(count, std::vector<double>(taps)), Matrix(tile, std::vector<double>(count))};
  for (size_t p = 0; p < count; ++p) matrices.input.push_back(productPolynomial(points, p, count));
  for (size_t p = 0; whole && p < points.size(); ++p)
    matrices.divisor = std::lcm(matrices.divisor, slopeAt(points, p).numerator);
  for (size_t p = 0; p < points.size(); ++p) {
    const Rational share = Rational(matrices.divisor) / slopeAt(points, p);
    Rational power = 1;
    for (int64_t i = 0; i < std::max(tile, taps); ++i, power = power * points[p]) {
      if (i < tile) matrices.output[i][p] = (whole ? power * share : power).toDouble();
      if (i < taps) matrices.weight[p][i] = (whole ? power : power * share).toDouble();
    }
  }
  matrices.weight.back().back() = 1;
  matrices.output.back().back() = static_cast<double>(matrices.divisor);
  return matrices;
}

template <bool kWhole>
const WinogradMatrices& tabulated(int64_t tile, int64_t taps) {
  constexpr int kMostPoints = kWhole ? kMostIntegerPoints : kMostWinogradPoints;
  static const auto all = [] {
    std::map<std::pair<int64_t, int64_t>, WinogradMatrices> bySize;
    for (int64_t m = 1; m <= kMostPoints; ++m) {
      for (int64_t r = 1; m + r - 1 <= kMostPoints; ++r) bySize[{m, r}] = derive(m, r, kWhole);
    }
    return bySize;
  }();
  KILN_CHECK(all.contains({tile, taps}));
  return all.at({tile, taps});
}

double sumOfSquares(const std::vector<double>& row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
}

}  // namespace

const WinogradMatrices& winogradMatrices(int64_t tile, int64_t taps) { return tabulated<false>(tile, taps); }
const WinogradMatrices& integerWinogradMatrices(int64_t tile, int64_t taps) {
  return tabulated<true>(tile, taps);
}

double winogradErrorGrowth(int64_t tile, int64_t taps) {
  // Each point's product carries an independent relative error, and its size follows from the two row norms.
  const WinogradMatrices& matrices = winogradMatrices(tile, taps);
  double variance = 0;
  for (const auto& row : matrices.output) {
    for (int p = 0; p < matrices.points(); ++p) {
      variance += row[p] * row[p] * sumOfSquares(matrices.input[p]) * sumOfSquares(matrices.weight[p]);
    }
  }
  return std::sqrt(variance / static_cast<double>(tile * taps));
}

}  // namespace kiln
