// Resampling and flooding along one axis of a grid.
#include "lib/graph/grid_ops.h"
#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

Types inferResample(const Node& node) {
  const Value* x = node.inputs[0];
  return {{x->dtype(), withDim(x->shape(), node.integer("axis"), node.inputs[1]->shape()[0])}};
}

Expr resampleElement(const Node& node, Operands& in, const Exprs& index) {
  constexpr int64_t kMostUnrolled = 4;
  const int64_t axis = node.integer("axis");
  const Expr taps = node.inputs[2]->shape()[0], last = node.inputs[0]->shape()[axis] - 1;
  const Expr first = cast(DType::Index, in.load(1, {index[axis]}));
  const Expr zero = constant(computeType(node.output()->dtype()), 0);
  const Register sum = in.code.declare("sum", zero, lanesOf(index));
  const auto addTap = [&](Expr tap) {
    const Expr x = in.load(0, withDim(index, axis, clamp(first + tap, 0, last)));
    in.code.assign(sum, fma(in.load(2, {tap, index[axis]}), x, in.code.read(sum)));
  };
  in.code.loop("tap", taps, addTap, kMostUnrolled);
  return in.code.read(sum);
}

void checkResample(const Node& node) {
  checkAxis(node);
  const Value *first = node.inputs[1], *weights = node.inputs[2];
  requireOf(node, first->rank() == 1 && weights->rank() == 2 && weights->shape()[1] == first->shape()[0],
            "a first tap and a column of weights for each position");
}

double resampleFlops(const Node& node) {
  return 2 * typical(node.output()->type.size()) * typical(node.inputs[2]->shape()[0]);
}

void floodProcedure(const Node& node, Procedure& procedure) {
  const auto state = [](ops::Cell cell) { return Expr::intConst(DType::U8, static_cast<int64_t>(cell)); };
  const Expr wall = state(ops::Cell::Wall), wet = state(ops::Cell::Wet);
  const Shape& shape = node.output()->shape();
  const int64_t axis = node.integer("axis");
  procedure.forEach(withDim(shape, axis, 1), [&](Procedure::Task& task, const Exprs& line) {
    LoopBuilder& code = task.code;
    for (const bool isWayBack : {false, true}) {
      const Register previous = code.declare("previous", wet);
      code.loop("step", shape[axis], [&](Expr step) {
        const Exprs index = withDim(line, axis, isWayBack ? shape[axis] - 1 - step : step);
        const Expr before = isWayBack ? task.readOutput(index) : task.load(0, index);
        const Expr after = select(eq(code.read(previous), wet) && !eq(before, wall), wet, before);
        task.writeOutput(index, after);
        code.assign(previous, after);
      });
    }
  });
}

}  // namespace

OpDefs gridOps() {
  return {
      {.name = "resample",
       .pattern = Pattern::Anchor,
       .operands = 3,
       .infer = inferResample,
       .element = resampleElement,
       .rules = checkResample,
       .flops = resampleFlops,
       .outliers = always(Outliers::MayDrop)},
      {.name = "flood",
       .pattern = Pattern::Procedure,
       .operands = 1,
       .infer = inferLikeInput,
       .procedure = floodProcedure,
       .rules = checkAxis},
  };
}

namespace ops {

Val resample(Val x, int64_t axis, Val first, Val weights) {
  requireSameDType({x, weights});
  KILN_CHECK(isFloat(x.dtype()) && first.dtype() == DType::I32);
  x.builder().require(x.dim(axis) > 0 || kiln::eq(first.dim(0), 0), "an empty axis cannot be resampled");
  return x.builder().add("resample", {x, first, weights}, {{"axis", axis}});
}

Val flood(Val cells, int64_t axis) {
  KILN_CHECK(cells.dtype() == DType::U8);
  return cells.builder().add("flood", {cells}, {{"axis", axis}});
}

}  // namespace ops
}  // namespace kiln
