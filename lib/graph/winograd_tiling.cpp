#include "lib/graph/winograd_tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kiln {

WinogradTiling::WinogradTiling(const Ints& tile, const Window& window) {
  for (size_t axis = 0; axis < tile.size(); ++axis)
    axes.push_back({tile[axis], window.filter[axis], window.strides[axis]});
}

WinogradTiling WinogradTiling::ofWeightTransform(const Node& node) {
  const Shape& weight = node.inputs[0]->shape();
  return {node.get<Ints>("tile"),
          {.filter = toInts({weight.begin() + 2, weight.end()}), .strides = node.get<Ints>("strides")}};
}

Ints WinogradTiling::points() const {
  Ints points;
  for (const WinogradAxis& axis : axes) points.push_back(axis.points());
  return points;
}

Ints WinogradTiling::taps() const {
  Ints taps;
  for (const WinogradAxis& axis : axes) taps.push_back(axis.taps());
  return taps;
}

double WinogradTiling::errorGrowth() const {
  double growth = 1;
  for (const WinogradAxis& axis : axes)
    growth *= axis.isTransformed() ? axis.matrices(DType::F32).errorGrowth : 1;
  return growth;
}

int64_t WinogradTiling::integerDivisor() const {
  int64_t divisor = 1;
  for (const WinogradAxis& axis : axes)
    divisor *= axis.isTransformed() ? axis.matrices(DType::I32).divisor : 1;
  return divisor;
}

double WinogradTiling::largestGain(Matrix WinogradMatrices::* which, DType dtype) const {
  double gain = 1;
  for (const WinogradAxis& axis : axes) {
    if (!axis.isTransformed()) continue;
    double most = 0;
    for (const std::vector<double>& row : axis.matrices(dtype).*which)
      most = std::max(most, std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(),
                                                  [](double x) { return std::abs(x); }));
    gain *= most;
  }
  return gain;
}

bool WinogradTiling::isExactOnBytes(int64_t largestSum) const {
  for (const WinogradAxis& axis : axes) {
    if (axis.isTransformed() && (axis.stride > 1 || axis.points() > kMostIntegerPoints)) return false;
  }
  const double input = 255 * largestGain(&WinogradMatrices::input, DType::I32);
  const double weight = 128 * largestGain(&WinogradMatrices::weight, DType::I32);
  // The divisor's odd part has an inverse modulo 2^32. Each factor of two costs a bit.
  const int64_t twos = integerDivisor() & -integerDivisor();
  return std::max(input, weight) <= INT16_MAX && largestSum * twos <= INT32_MAX;
}

}  // namespace kiln
