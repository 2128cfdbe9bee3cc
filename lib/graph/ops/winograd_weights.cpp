// Transforms a constant weight for Winograd, one axis at a time, on all cores.
#include <algorithm>

#include "lib/graph/ops/families.h"
#include "lib/graph/packed_ops.h"
#include "lib/support/parallel.h"

namespace kiln {
namespace {

// Multiplies the middle axis of `in`, which is [outer, columns, inner], by the matrix.
void transformAxis(const Matrix& matrix, int64_t inner, const std::vector<double>& in,
                   std::vector<double>& out) {
  const int64_t columns = std::ssize(matrix[0]);
  const int64_t outer = std::ssize(in) / (columns * inner);
  out.assign(outer * matrix.size() * inner, 0);
  double* to = out.data();
  for (int64_t o = 0; o < outer; ++o) {
    for (const auto& row : matrix) {
      for (int64_t column = 0; column < columns; ++column) {
        const double factor = row[column];
        const double* from = &in[(o * columns + column) * inner];
        for (int64_t i = 0; factor != 0 && i < inner; ++i) to[i] += factor * from[i];
      }
      to += inner;
    }
  }
}

// For each element of a transformed filter, its row in a panel's [points, taps, channels], at channel 0.
Ints rowsOfElements(const WinogradTiling& tiling, int64_t channels) {
  Ints rows = {0};
  int64_t pointStride = elementCount(tiling.points()) * elementCount(tiling.taps()) * channels;
  int64_t tapStride = elementCount(tiling.taps()) * channels;
  for (const WinogradAxis& axis : tiling.axes) {
    pointStride /= axis.points();
    tapStride /= axis.taps();
    Ints finer;
    for (const int64_t row : rows) {
      for (int64_t i = 0; i < axis.points() * axis.taps(); ++i)
        finer.push_back(row + i * (axis.isTransformed() ? pointStride : tapStride));
    }
    rows = finer;
  }
  return rows;
}

}  // namespace

Tensor transformWinogradWeight(const Node& node, const std::vector<Tensor>& inputs) {
  const Tensor& weight = inputs[0];
  const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
  const int64_t panel = node.integer("panel");
  const int64_t channels = weight.shape()[1];
  const int64_t taps = weight.size() / weight.shape()[0] / channels;
  const Ints rows = rowsOfElements(tiling, channels);
  Tensor result(weight.dtype(), toInts(node.output()->shape()));

  constexpr int64_t kChannelsPerTask = 64;
  const int64_t tasksPerPanel = (channels + kChannelsPerTask - 1) / kChannelsPerTask;
  parallelFor(result.shape()[0] * tasksPerPanel, [&](int64_t task) {
    const int64_t p = task / tasksPerPanel;
    const int64_t first = task % tasksPerPanel * kChannelsPerTask;
    const int64_t width = std::min(panel, weight.shape()[0] - p * panel);
    std::vector<double> values;
    std::vector<double> next;
    for (int64_t channel = first; channel < std::min(channels, first + kChannelsPerTask); ++channel) {
      values.resize(taps * width);
      for (int64_t column = 0; column < width; ++column) {
        const int64_t from = ((p * panel + column) * channels + channel) * taps;
        for (int64_t tap = 0; tap < taps; ++tap) values[tap * width + column] = weight.getDouble(from + tap);
      }
      int64_t inner = taps * width;
      for (const WinogradAxis& axis : tiling.axes) {
        inner /= axis.filter;
        if (!axis.isTransformed()) continue;
        transformAxis(axis.matrices(weight.dtype()).weight, inner, values, next);
        values.swap(next);
      }
      for (int64_t element = 0; element < std::ssize(rows); ++element) {
        const int64_t to = (p * std::ssize(rows) * channels + rows[element] + channel) * panel;
        const double* from = &values[element * width];
        if (result.dtype() == DType::F32) {
          std::copy_n(from, width, &result.as<float>()[to]);
        } else if (result.dtype() == DType::I16) {
          std::copy_n(from, width, &result.as<int16_t>()[to]);
        } else {
          for (int64_t column = 0; column < width; ++column) result.setDouble(to + column, from[column]);
        }
      }
    }
  });
  return result;
}

}  // namespace kiln
