// Resampling and flooding along one axis.
#include <algorithm>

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

Routines gridRoutines() { return {{"resample", resample}, {"flood", flood}}; }

}  // namespace kiln::reference
