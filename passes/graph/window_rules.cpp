// nnU-Net places its windows in floating point, and a module's host side has only integers. The two differ
// where an exact quotient is a whole number or a half, and rounding tips it to one side. That adds or moves a
// window, and so changes the logits, so those cases are worked out here as a double would have them.
#include "passes/graph/window_rules.h"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

using Package = WindowOptions::Package;
using Blend = WindowOptions::Blend;

constexpr int kFractionBits = 52;  // Of a double.

/// The largest power of two that is at most `x`, and at least 1.
Expr leadingBit(Expr x) {
  Expr bit = 1;
  for (const int shift : {16, 8, 4, 2, 1}) {
    const Expr higher = bit * (int64_t{1} << shift);
    bit = abbreviated(select(higher <= x, higher, bit));
  }
  return bit;
}

struct Fraction {
  int64_t numerator, denominator;
};

/// The fraction that a user means by a decimal: 1 - 0.7 is 3/10, though as a double it is a little more.
Fraction simplestFraction(double value) {
  constexpr int64_t kLargestDenominator = 100'000;
  for (int64_t denominator = 1;; ++denominator) {
    const double scaled = value * static_cast<double>(denominator);
    if (std::abs(scaled - std::round(scaled)) < 1e-9 || denominator == kLargestDenominator)
      return {std::llround(scaled), denominator};
  }
}

/// ceil(length / (window * step)), in doubles.
Expr countGaps(Expr length, int64_t window, Fraction step) {
  const int64_t scaledStride = window * step.numerator;
  if (scaledStride <= step.denominator) return length;  // No two windows start at one place.
  const Expr scaledLength = length * step.denominator;
  const Expr gaps = abbreviated(ceilDiv(scaledLength, scaledStride));

  // A stride that was rounded down lifts a whole quotient by a fixed share of itself. That survives the next
  // rounding where it passes half of the quotient's last place, and so where its mantissa passes a threshold.
  const auto denominator = static_cast<double>(step.denominator);
  const double stride = static_cast<double>(window) * (static_cast<double>(step.numerator) / denominator);
  const double shortfall = std::fma(-stride, denominator, static_cast<double>(scaledStride));
  if (shortfall <= 0) return gaps;
  const long double threshold = std::ldexp(1.0L * stride * denominator / shortfall, -kFractionBits - 1);
  if (threshold >= 2) return gaps;
  const Expr isLifted =
      gaps * kLongestVolumeAxis > leadingBit(gaps) * static_cast<int64_t>(threshold * kLongestVolumeAxis);
  return abbreviated(gaps + select(eq(scaledLength % scaledStride, 0) && isLifted, 1, 0));
}

/// length / gaps * index in doubles, rounded half to even.
Expr spreadEvenly(Expr length, Expr gaps, Expr index) {
  const Expr whole = abbreviated(index * length / gaps), twiceTheRest = index * length % gaps * 2;

  // The rounding error of length / gaps, in units of its last place over `gaps`.
  const Expr strideBit = leadingBit(abbreviated(length / gaps));
  const Expr cutOff = abbreviated((int64_t{1} << kFractionBits) / strideBit % gaps * (length % gaps) % gaps);
  const Expr error = abbreviated(select(cutOff * 2 > gaps, gaps - cutOff, -cutOff));
  // It moves the product off a tie if it grows past half of the product's last place.
  const Expr drift = index * error * strideBit * 2, margin = gaps * leadingBit(whole);
  const Expr tieGoesUp = drift > margin || (drift >= -margin && eq(whole % 2, 1));
  return whole + abbreviated(select(twiceTheRest > gaps || (eq(twiceTheRest, gaps) && tieGoesUp), 1, 0));
}

/// A product of bells whose deviation is an eighth of the window, and whose height is 1.
std::vector<double> gaussian(const Ints& window, const std::function<double(int64_t size)>& centerOf) {
  std::vector<double> weights = {1};
  for (const int64_t size : window) {
    std::vector<double> longer;
    for (const double outer : weights) {
      for (int64_t i = 0; i < size; ++i) {
        const double deviations = (static_cast<double>(i) - centerOf(size)) * 8 / static_cast<double>(size);
        longer.push_back(outer * std::exp(-deviations * deviations / 2));
      }
    }
    weights = std::move(longer);
  }
  return weights;
}

// Held as halves, ten times as high. What that rounds to zero gets the least weight that is left.
std::vector<double> nnUnetGaussian(const Ints& window) {
  std::vector<double> weights = gaussian(window, [](int64_t size) { return std::floor(size / 2.0); });
  Tensor half(DType::F16, {});
  double least = INFINITY;
  for (double& weight : weights) {
    half.setDouble(0, 10 * weight);
    weight = half.getDouble(0);
    if (weight > 0) least = std::min(least, weight);
  }
  for (double& weight : weights) weight = std::max(weight, least);
  return weights;
}

std::vector<double> monaiGaussian(const Ints& window) {
  std::vector<double> weights = gaussian(window, [](int64_t size) { return (size - 1) / 2.0; });
  for (double& weight : weights) weight = std::max(weight, 1e-3);
  return weights;
}

}  // namespace

WindowPositions placeWindows(Expr extent, int64_t window, const WindowOptions& options) {
  const Expr length = extent - window;
  if (options.package == Package::Monai) {
    const double share = 1 - options.overlap.value_or(0.25);
    const auto stride = std::max<int64_t>(static_cast<int64_t>(static_cast<double>(window) * share), 1);
    return {ceilDiv(length, stride) + 1, [=](Expr index) { return min(index * stride, length); }};
  }
  const Expr gaps = countGaps(length, window, simplestFraction(1 - options.overlap.value_or(0.5)));
  return {gaps + 1, [=](Expr index) { return spreadEvenly(length, max(gaps, 1), index); }};
}

std::optional<Tensor> blendingWeights(const Ints& window, const WindowOptions& options) {
  const bool isNnUnet = options.package == Package::NnUnet;
  if (options.blend.value_or(isNnUnet ? Blend::Gaussian : Blend::Constant) == Blend::Constant)
    return std::nullopt;
  return Tensor::ofDoubles(DType::F32, window, isNnUnet ? nnUnetGaussian(window) : monaiGaussian(window));
}

}  // namespace kiln
