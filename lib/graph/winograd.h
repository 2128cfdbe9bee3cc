// The matrices of Winograd's minimal filtering algorithm F(m, r), for one axis.
#pragma once

#include <cstdint>
#include <vector>

namespace kiln {

using Matrix = std::vector<std::vector<double>>;

/// From (m - 1) * stride + r samples, m outputs of an r-tap correlation are
///   output * ((weight * taps) . (input * samples))
struct WinogradMatrices {
  Matrix input;         ///< points x points
  Matrix weight;        ///< points x r
  Matrix output;        ///< m x points
  int64_t divisor = 1;  ///< The outputs come out this many times too large.
  /// By how much they magnify rounding error, against summing the products directly. The factors of several
  /// axes multiply.
  double errorGrowth = 1;

  int points() const { return static_cast<int>(input.size()); }
  /// r x points: gives back the taps from the transformed weight. Most of its entries are zero.
  Matrix weightInverse() const;
};

/// Of one phase. Beyond this the points lie so far apart that f32 loses too much.
constexpr int kMostWinogradPoints = 10;

bool hasWinogradMatrices(int64_t tile, int64_t taps, int64_t stride);
/// Derived by Cook-Toom in exact rationals.
const WinogradMatrices& winogradMatrices(int64_t tile, int64_t taps, int64_t stride = 1);

constexpr int kMostIntegerPoints = 6;

/// The same in whole numbers, for exact convs. Needs tile + taps - 1 <= kMostIntegerPoints.
const WinogradMatrices& integerWinogradMatrices(int64_t tile, int64_t taps);

}  // namespace kiln
