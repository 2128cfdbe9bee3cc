#include "lib/graph/winograd_tiling.h"

#include <algorithm>
#include <cmath>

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
    growth *= axis.isTransformed() ? axis.matrices(DType::F32).errorGrowth() : 1;
  return growth;
}

int64_t WinogradTiling::integerDivisor() const {
  int64_t divisor = 1;
  for (const WinogradAxis& axis : axes)
    divisor *= axis.isTransformed() ? axis.matrices(DType::I32).divisor : 1;
  return divisor;
}

bool WinogradTiling::isExactOnBytes(int64_t largestSum) const {
  const auto gain = [](const Matrix& matrix) {
    double most = 0;
    for (const auto& row : matrix) {
      double total = 0;
      for (const double entry : row) total += std::fabs(entry);
      most = std::max(most, total);
    }
    return most;
  };
  double input = 255;
  double weight = 128;
  for (const WinogradAxis& axis : axes) {
    if (!axis.isTransformed()) continue;
    if (axis.stride > 1 || axis.points() > kMostIntegerPoints) return false;
    input *= gain(axis.matrices(DType::I32).input);
    weight *= gain(axis.matrices(DType::I32).weight);
  }
  // The divisor's odd part has an inverse modulo 2^32. Each factor of two costs a bit.
  const int64_t twos = integerDivisor() & -integerDivisor();
  return std::max(input, weight) <= INT16_MAX && largestSum * twos <= INT32_MAX;
}

}  // namespace kiln
