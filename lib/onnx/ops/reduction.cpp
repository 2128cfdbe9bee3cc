// Reductions and running totals.
#include <cmath>

#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

using Import = std::function<Outputs(Call&)>;
using Reduction = Val (*)(Val, const Ints&);

// The axes moved from an attribute to an input at opset `since`.
Import reductionOp(Reduction reduction, int64_t since = 18) {
  return [=](Call& call) {
    const Val x = call.input(0);
    Ints axes = normalizedAxes(call.movedInts("axes", 1, since).value_or(Ints()), x.rank());
    if (!call.flag("noop_with_empty_axes") && axes.empty()) axes = firstAxes(x.rank());
    std::ranges::sort(axes);
    const Val result = cast(reduction(promoted(x), axes), x.dtype());
    return call.flag("keepdims", true) ? result : squeeze(result, axes);
  };
}

template <Reducer Kind>
Val plain(Val x, const Ints& axes) {
  return reduce(x, axes, Kind);
}

Val asFloat(Val x) { return isFloat(x.dtype()) ? x : cast(x, DType::F64); }

Val logSumExp(Val given, const Ints& axes) {
  const Val x = asFloat(given);
  const Val largest = reduce(x, axes, Reducer::Max);
  const Val shift = select(abs(largest) < INFINITY, largest, 0);
  return log(sum(exp(x - shift), axes)) + shift;
}

Import argOp(Reducer reducer) {
  return [=](Call& call) {
    const Val x = call.input(0);
    const int64_t axis = call.axis(x.rank(), 0);
    const Val position = argReduce(x, axis, reducer, call.flag("select_last_index"));
    return call.flag("keepdims", true) ? position : squeeze(position, {axis});
  };
}

Import cumulativeOp(Reducer reducer) {
  return [=](Call& call) {
    const Val x = call.input(0);
    const int64_t axis = normalizedAxis(call.constantInts(call.scalar(1), "the axis")[0], x.rank());
    return cumulate(x, axis, reducer, call.flag("exclusive"), call.flag("reverse"));
  };
}

constexpr std::string_view kConstantAxes = "Constant axes.";

// One step at a time, since no single shift keeps every prefix from overflowing or vanishing.
Outputs logCumSumExp(Call& call) {
  const int64_t axis = call.axis(call.input(0).rank(), 0);
  const Val rows = moveAxis(promoted(call.input(0)), axis, 0);
  const Val start = filled(call.g, rows.dtype(), dimsOf(rows, 1), -INFINITY);
  const Vals results =
      repeat(call.scope.region(), rows.dim(0), {start}, [&](Region& body, Expr step, const Vals& state) {
        const Val x = pick(body.bring(rows), 0, step);
        const Val high = max(state[0], x);
        const Val next =
            select(eq(abs(high), INFINITY), high, high + logOnePlus(exp(min(state[0], x) - high)));
        return Vals{next, next};
      });
  return cast(moveAxis(results[1], 0, axis), call.input(0).dtype());
}

}  // namespace

OnnxOps reductionOps() {
  return {
      {"ArgMax", 1, argOp(Reducer::Max)},
      {"ArgMin", 1, argOp(Reducer::Min)},
      {"CumProd", 26, cumulativeOp(Reducer::Product), "A constant axis."},
      {"CumSum", 11, cumulativeOp(Reducer::Sum), "A constant axis."},
      {"LogCumSumExp", 29, logCumSumExp},
      {"ReduceL1", 1, reductionOp([](Val x, const Ints& axes) { return sum(abs(x), axes); }), kConstantAxes},
      {"ReduceL2", 1, reductionOp([](Val x, const Ints& axes) { return sqrt(asFloat(sum(x * x, axes))); }),
       kConstantAxes},
      {"ReduceLogSum", 1, reductionOp([](Val x, const Ints& axes) { return log(asFloat(sum(x, axes))); }),
       kConstantAxes},
      {"ReduceLogSumExp", 1, reductionOp(logSumExp), kConstantAxes},
      {"ReduceMax", 1, reductionOp(plain<Reducer::Max>), kConstantAxes},
      {"ReduceMean", 1, reductionOp(mean), kConstantAxes},
      {"ReduceMin", 1, reductionOp(plain<Reducer::Min>), kConstantAxes},
      {"ReduceProd", 1, reductionOp(plain<Reducer::Product>), kConstantAxes},
      {"ReduceSum", 1, reductionOp(plain<Reducer::Sum>, 13), kConstantAxes},
      {"ReduceSumSquare", 1, reductionOp([](Val x, const Ints& axes) { return sum(x * x, axes); }),
       kConstantAxes},
  };
}

}  // namespace kiln::frontend
