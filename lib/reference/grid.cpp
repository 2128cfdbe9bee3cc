// Interpolating and flooding on a grid.
#include <algorithm>
#include <cmath>

#include "lib/graph/grid_ops.h"
#include "lib/reference/routines.h"

namespace kiln::reference {
namespace {

/// Calls `visit` with the offset of each line along `axis`, in the first input and in the output.
void forEachLine(const Call& call, int64_t axis, const std::function<void(int64_t, int64_t)>& visit) {
  Ints lines = call.shape();
  lines[axis] = 1;
  forEachRun(lines, {stridesOf(call.inputs[0].shape()), stridesOf(call.shape())}, [&](const Run& run) {
    for (int64_t i = 0; i < run.length; ++i) visit(run.at(0, i), run.at(1, i));
  });
}

Tensors resample(const Call& call) {
  const Tensor &x = call.inputs[0], &first = call.inputs[1], &weights = call.inputs[2];
  const int64_t axis = call.node.integer("axis"), step = stridesOf(x.shape())[axis];
  Tensor result(DType::F64, call.shape());
  forEachLine(call, axis, [&](int64_t from, int64_t to) {
    for (int64_t i = 0; i < first.size(); ++i) {
      double sum = 0;
      for (int64_t tap = 0; tap < weights.shape()[0]; ++tap) {
        const int64_t source = std::clamp<int64_t>(first.getInt(i) + tap, 0, x.shape()[axis] - 1);
        sum += weights.getDouble(tap * first.size() + i) * x.getDouble(from + source * step);
      }
      result.setDouble(to + i * step, sum);
    }
  });
  return {result};
}

// The part of `x` that starts at `offset` and has the axes from `axis` on, at a position along each of them.
double interpolated(const Tensor& x, int64_t offset, size_t axis, const std::vector<double>& position) {
  if (axis == x.shape().size()) return x.getDouble(offset);
  const double at = position[axis - 2], low = std::floor(at);
  double sum = 0;
  for (const double tap : {low, low + 1}) {
    if (tap < 0 || tap >= static_cast<double>(x.shape()[axis])) continue;
    sum += (1 - std::abs(at - tap)) *
           interpolated(x, offset * x.shape()[axis] + static_cast<int64_t>(tap), axis + 1, position);
  }
  return sum;
}

Tensors sample(const Call& call) {
  const Ints shape = call.shape();
  Tensor result(DType::F64, shape);
  const int64_t places = elementCount({shape.begin() + 2, shape.end()});
  std::vector<double> position(shape.size() - 2);
  for (int64_t i = 0; i < result.size(); ++i) {
    const int64_t plane = i / places;
    for (size_t axis = 0; axis < position.size(); ++axis)
      position[axis] = call.inputs[axis + 1].getDouble(plane / shape[1] * places + i % places);
    result.setDouble(i, std::ranges::any_of(position, isNanValue<double>)
                            ? NAN
                            : interpolated(call.inputs[0], plane, 2, position));
  }
  return {result};
}

Tensors flood(const Call& call) {
  using enum ops::Cell;
  const int64_t axis = call.node.integer("axis");
  const int64_t length = call.shape()[axis], step = stridesOf(call.shape())[axis];
  const Tensor result(DType::U8, call.shape());
  const std::span<ops::Cell> before = call.inputs[0].as<ops::Cell>(), after = result.as<ops::Cell>();
  // Each stretch between walls is wet throughout, or dry. The result starts as walls.
  forEachLine(call, axis, [&](int64_t line, int64_t) {
    for (int64_t begin = 0, end = 0; begin < length; begin = ++end) {
      bool isWet = begin == 0;
      for (; end < length && before[line + end * step] != Wall; ++end)
        isWet |= before[line + end * step] == Wet;
      for (int64_t i = begin; i < end; ++i) after[line + i * step] = isWet || end == length ? Wet : Dry;
    }
  });
  return {result};
}

}  // namespace

Routines gridRoutines() { return {{"resample", resample}, {"sample", sample}, {"flood", flood}}; }

}  // namespace kiln::reference
