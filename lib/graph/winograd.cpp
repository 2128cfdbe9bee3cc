// Cook-Toom: a product of polynomials is found by evaluating both at some points and interpolating.
// Correlation is its transpose. With M(x) the product of (x - p) over the finite points p, and the last point
// at infinity:
//   output[i][p] = p^i      weight[p][j] = p^j / M'(p)      input[p] = the coefficients of M(x) / (x - p)
//
// A correlation of stride 2 is the sum of two of stride 1, its phases: the even taps on the even samples, and
// the odd taps on the odd ones (Huang et al., arXiv:2002.00552). Each has its own points.
#include "lib/graph/winograd.h"

#include <algorithm>
#include <array>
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

// Points in ± pairs let the transforms share sums. These have the least `errorGrowth` among the eighths that
// leave no rounded constant in the input and output transforms.
std::vector<Rational> finitePoints(int64_t count) {
  static const std::vector<int64_t> kEighths[kMostWinogradPoints] = {
      {}, {}, {8}, {8}, {3, 10}, {5, 12}, {2, 7, 14}, {8, 16, 4}, {2, 5, 9, 18}, {3, 7, 10, 20}};
  std::vector<Rational> points;
  if (count % 2 == 1) points.emplace_back(0);
  for (const int64_t eighths : kEighths[count]) points.insert(points.end(), {{eighths, 8}, {-eighths, 8}});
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

// One tap needs no transform: each sample is a point.
WinogradMatrices untransformed(int64_t tile) {
  Matrix identity(tile, std::vector<double>(tile));
  for (int64_t i = 0; i < tile; ++i) identity[i][i] = 1;
  return {identity, Matrix(tile, {1.0}), identity};
}

double sumOfSquares(const std::vector<double>& row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
}

// Each point's product carries an independent relative error, and its size follows from the two row norms.
double errorGrowthOf(const WinogradMatrices& matrices) {
  double variance = 0;
  for (const auto& row : matrices.output) {
    for (int p = 0; p < matrices.points(); ++p)
      variance += row[p] * row[p] * sumOfSquares(matrices.input[p]) * sumOfSquares(matrices.weight[p]);
  }
  return std::sqrt(variance / static_cast<double>(matrices.output.size() * matrices.weight[0].size()));
}

WinogradMatrices deriveByPhases(int64_t tile, int64_t taps, int64_t stride) {
  const int64_t count = (tile - 1) * stride + taps;
  WinogradMatrices all{.output = Matrix(tile)};
  for (int64_t phase = 0; phase < stride; ++phase) {
    const auto spread = [&](const std::vector<double>& row, int64_t length) {
      std::vector<double> wide(length);
      for (size_t i = 0; i < row.size(); ++i) wide[phase + i * stride] = row[i];
      return wide;
    };
    const int64_t own = (taps - phase + stride - 1) / stride;
    const WinogradMatrices part = own == 1 ? untransformed(tile) : derive(tile, own, false);
    for (int p = 0; p < part.points(); ++p) {
      all.input.push_back(spread(part.input[p], count));
      all.weight.push_back(spread(part.weight[p], taps));
      for (int64_t i = 0; i < tile; ++i) all.output[i].push_back(part.output[i][p]);
    }
  }
  all.errorGrowth = errorGrowthOf(all);
  return all;
}

// At larger strides a filter's phases have so few taps that nothing is saved.
constexpr int64_t kMostStride = 2;

/// By tile, taps and stride.
const auto& floatTable() {
  static const auto table = [] {
    std::map<std::array<int64_t, 3>, WinogradMatrices> bySize;
    for (int64_t stride = 1; stride <= kMostStride; ++stride) {
      for (int64_t m = 2; m <= kMostWinogradPoints; ++m) {
        for (int64_t r = stride + 1; m + (r - 1) / stride <= kMostWinogradPoints; ++r)
          bySize[{m, r, stride}] = deriveByPhases(m, r, stride);
      }
    }
    return bySize;
  }();
  return table;
}

}  // namespace

bool hasWinogradMatrices(int64_t tile, int64_t taps, int64_t stride) {
  return floatTable().contains({tile, taps, stride});
}

const WinogradMatrices& winogradMatrices(int64_t tile, int64_t taps, int64_t stride) {
  KILN_CHECK(hasWinogradMatrices(tile, taps, stride));
  return floatTable().at({tile, taps, stride});
}

const WinogradMatrices& integerWinogradMatrices(int64_t tile, int64_t taps) {
  static const auto table = [] {
    std::map<std::pair<int64_t, int64_t>, WinogradMatrices> bySize;
    for (int64_t m = 1; m <= kMostIntegerPoints; ++m) {
      for (int64_t r = 1; m + r - 1 <= kMostIntegerPoints; ++r) bySize[{m, r}] = derive(m, r, true);
    }
    return bySize;
  }();
  KILN_CHECK(table.contains({tile, taps}));
  return table.at({tile, taps});
}

// Gauss-Jordan elimination on [weight | identity]. The sparsest rows, which hold one tap each, are the first
// pivots.
Matrix WinogradMatrices::weightInverse() const {
  constexpr double kNegligible = 1e-12;
  const size_t taps = weight[0].size();
  Matrix rows = weight;
  for (int p = 0; p < points(); ++p) {
    rows[p].resize(taps + points());
    rows[p][taps + p] = 1;
  }
  std::ranges::sort(rows, std::greater(), [&](const auto& row) {
    return std::pair(std::ranges::count(row, 0.0),
                     std::vector(row.begin() + std::ssize(weight[0]), row.end()));
  });
  Matrix pivots(taps);
  for (std::vector<double>& row : rows) {
    const auto eliminate = [&](std::vector<double>& from, size_t tap) {
      const double multiple = from[tap];
      for (size_t i = 0; i < from.size(); ++i) {
        from[i] -= multiple * pivots[tap][i];
        if (std::abs(from[i]) < kNegligible) from[i] = 0;
      }
    };
    for (size_t tap = 0; tap < taps; ++tap) {
      if (!pivots[tap].empty()) eliminate(row, tap);
    }
    const size_t lead = std::ranges::find_if(row, [](double entry) { return entry != 0; }) - row.begin();
    if (lead >= taps) continue;
    for (const double entry : row) pivots[lead].push_back(entry / row[lead]);
    for (size_t tap = 0; tap < taps; ++tap) {
      if (tap != lead && !pivots[tap].empty()) eliminate(pivots[tap], lead);
    }
  }
  for (std::vector<double>& row : pivots) row.erase(row.begin(), row.begin() + static_cast<ptrdiff_t>(taps));
  return pivots;
}

}  // namespace kiln
