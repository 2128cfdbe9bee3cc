// Interpolating and flooding on a grid.
#include <cmath>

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

Types inferSample(const Node& node) {
  const Value* x = node.inputs[0];
  return {{x->dtype(), withDim(node.inputs[1]->shape(), 1, x->shape()[1])}};
}

Expr sampleElement(const Node& node, Operands& in, const Exprs& index) {
  const int axes = node.output()->rank() - 2;
  const Shape& extents = node.inputs[0]->shape();
  Exprs firsts, fractions;
  Expr isUnknown = false;
  for (int axis = 0; axis < axes; ++axis) {
    const Expr position = in.code.let("position", in.load(axis + 1, withDim(index, 1, 0)));
    const Expr low = apply(Op::Floor, {position});
    const Expr isNear = low >= -1 && low < cast(low->dtype, extents[axis + 2]);
    firsts.push_back(in.code.let("first", cast(DType::Index, cast(DType::I32, select(isNear, low, -2)))));
    fractions.push_back(position - low);
    isUnknown = isUnknown || isNan(position);
  }
  Expr total = constant(fractions[0]->dtype, 0);
  for (int corner = 0; corner < 1 << axes; ++corner) {
    Exprs source = {index[0], index[1]};
    Expr weight = constant(total->dtype, 1), inside = true;
    for (int axis = 0; axis < axes; ++axis) {
      const int step = corner >> (axes - 1 - axis) & 1;
      const Expr at = firsts[axis] + step;
      source.push_back(clamp(at, 0, extents[axis + 2] - 1));
      inside = inside && at >= 0 && at < extents[axis + 2];
      weight = weight * (step == 1 ? fractions[axis] : 1 - fractions[axis]);
    }
    total = total + select(inside, in.load(0, source, product(extents) > 0) * weight, 0);
  }
  return select(isUnknown, NAN, total);
}

void checkSample(const Node& node) {
  const Shape& shape = node.inputs[1]->shape();
  requireOf(node, node.inputs[0]->rank() == std::ssize(shape) && node.inputs.size() + 1 == shape.size(),
            "a position for each spatial axis");
  for (size_t i = 1; i < node.inputs.size(); ++i)
    requireOf(node, node.inputs[i]->shape() == withDim(shape, 1, 1),
              "positions of one shape, with one channel");
}

double sampleFlops(const Node& node) {
  return typical(node.output()->type.size()) * (2 << (node.output()->rank() - 2));
}

// Each channel reads the positions. For a few planes, working them out again is quicker than storing them.
// With channels in the lanes, that would be scalar work.
bool sampleReadsOnce(const Node& node, int operand) {
  constexpr int64_t kFewChannels = 4;
  const TensorType& result = node.output()->type;
  return operand > 0 && result.isPlain() && typicalValue(result.shape[1]) <= kFewChannels;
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
      {.name = "sample",
       .pattern = Pattern::Anchor,
       .operands = Arity::atLeast(2),
       .infer = inferSample,
       .element = sampleElement,
       .rules = checkSample,
       .flops = sampleFlops,
       .response = [](const Node&,
                      int operand) { return operand > 0 ? Response::Magnifies : Response::Smooth; },
       .outliers = always(Outliers::MayDrop),
       .readsOnce = sampleReadsOnce},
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

Val sample(Val x, const Vals& positions) {
  const Vals operands = joined({x}, positions);
  requireSameDType(operands);
  KILN_CHECK(isFloat(x.dtype()));
  return x.builder().add("sample", operands);
}

Val flood(Val cells, int64_t axis) {
  KILN_CHECK(cells.dtype() == DType::U8);
  return cells.builder().add("flood", {cells}, {{"axis", axis}});
}

}  // namespace ops
}  // namespace kiln
