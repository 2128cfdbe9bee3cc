#include "passes/graph/windows/window_rules.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lib/graph/ops.h"
#include "passes/graph/windows/double_rounding.h"

namespace kiln {
namespace {

using Package = WindowOptions::Package;
using Blend = WindowOptions::Blend;

/// The fraction that a user means by a decimal: 1 - 0.7 is 3/10, though as a double it is a little more.
Fraction simplestFraction(double value) {
  constexpr int64_t kLargestDenominator = 100'000;
  for (int64_t denominator = 1;; ++denominator) {
    const double scaled = value * static_cast<double>(denominator);
    if (std::abs(scaled - std::round(scaled)) < 1e-9 || denominator == kLargestDenominator)
      return {std::llround(scaled), denominator};
  }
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

/// Each element takes the nearest of `weights`, as PyTorch's "nearest-exact" finds it.
Tensor resized(const Tensor& weights, const Ints& size) {
  Ints sources = {0};
  for (size_t axis = 0; axis < size.size(); ++axis) {
    const int64_t extent = weights.shape()[axis];
    const float scale = static_cast<float>(extent) / static_cast<float>(size[axis]);
    Ints longer;
    for (const int64_t outer : sources) {
      for (int64_t i = 0; i < size[axis]; ++i)
        longer.push_back(outer * extent +
                         std::min<int64_t>((static_cast<float>(i) + 0.5F) * scale, extent - 1));
    }
    sources = std::move(longer);
  }
  Tensor result(weights.dtype(), size);
  for (int64_t i = 0; i < result.size(); ++i) result.setDouble(i, weights.getDouble(sources[i]));
  return result;
}

}  // namespace

WindowPositions placeWindows(Expr extent, int64_t window, const WindowOptions& options) {
  const Expr length = extent - window;
  if (options.package == Package::Monai) {
    const double share = 1 - options.overlap.value_or(0.25);
    const auto stride = std::max<int64_t>(static_cast<int64_t>(static_cast<double>(window) * share), 1);
    return {ceilDiv(length, stride) + 1, [=](Expr index) { return min(index * stride, length); }};
  }
  // nnU-Net takes the fewest gaps that are no longer than its step, and makes them equal.
  const Fraction step = simplestFraction(1 - options.overlap.value_or(0.5));
  const bool isEverywhere = window * step.numerator <= step.denominator;  // No two start at one place.
  const Expr gaps = isEverywhere ? length : ceilOfQuotient(length, window, step);
  return {gaps + 1, [=](Expr index) { return roundedMultiple(length, max(gaps, 1), index); }};
}

Shape volumeExtents(const Shape& window) {
  constexpr std::array kNames = {"depth", "height", "width"};
  Shape extents;
  for (const Expr size : window) {
    const char* name = kNames[kNames.size() - window.size() + extents.size()];
    extents.push_back(makeSymbol(name, {1, kLongestVolumeAxis}, 2 * size.value()));
  }
  return extents;
}

std::vector<std::optional<Tensor>> blendingWeights(const Ints& window, const std::vector<Ints>& outputs,
                                                   const WindowOptions& options) {
  const bool isNnUnet = options.package == Package::NnUnet;
  if (options.blend.value_or(isNnUnet ? Blend::Gaussian : Blend::Constant) == Blend::Constant)
    return std::vector<std::optional<Tensor>>(outputs.size());
  const Tensor whole =
      Tensor::ofDoubles(DType::F32, window, isNnUnet ? nnUnetGaussian(window) : monaiGaussian(window));
  // MONAI resizes each output's weights from those of the output before it.
  std::vector<std::optional<Tensor>> weights;
  for (const Ints& size : outputs)
    weights.emplace_back(size == window ? whole : resized(weights.empty() ? whole : *weights.back(), size));
  return weights;
}

Val paddedFrom(Val position, Expr extent, WindowOptions::Padding padding) {
  using namespace ops;
  using enum WindowOptions::Padding;
  GraphBuilder& g = position.builder();
  if (padding == Replicate) return min(max(position, 0), g.dim(extent - 1));
  const Val period = g.dim(padding == Circular ? extent : max(2 * (extent - 1), 1));
  const Val phase = (position % period + period) % period;
  return padding == Circular ? phase : min(phase, period - phase);
}

Expr roundedQuotient(Expr dividend, Expr divisor) {
  const Expr whole = abbreviated(dividend / divisor), twiceTheRest = dividend % divisor * 2;
  return whole + abbreviated(select(twiceTheRest + whole % 2 > divisor, 1, 0));
}

}  // namespace kiln
