#include "backends/cpu/schedules/rounding.h"

#include <cfloat>
#include <cmath>

#include "backends/cpu/schedules/costs.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/sum_error.h"

namespace kiln::cpu {
namespace {

// Both stop short of their types' limits, by more than the floats that find the steps can be off.
constexpr double kLargestOperand = 32700, kLargestSum = 0.998 * 0x1p31;

// A channel whose weights are shorter than this adds less to a result than its step can tell.
constexpr double kLeastGain = 1e-30;

}  // namespace

Rounding::Rounding(DType operand, int64_t depth, double slack)
    : operand_(operand),
      depth_(static_cast<double>(depth)),
      slack_(slack),
      // Rounding may lengthen a vector by half a step in each element.
      rowLength_(std::sqrt(kLargestSum * slack) - std::sqrt(depth_) / 2),
      columnLength_(std::sqrt(kLargestSum / slack) - std::sqrt(depth_) / 2) {}

double Rounding::error() const {
  if (isFloat(operand_)) return operand_ == DType::F16 ? kErrorOfHalves : kErrorOfBrainFloats;
  // An error that is uniform within a step has a variance of 1/12.
  return std::sqrt(depth_ / 12) * std::hypot(std::max(slack_, 1.0) / rowLength_, 1 / columnLength_);
}

std::string Rounding::refuseUnlessAccurate(const Target& target, double growth) const {
  return isFairShare(error() * growth, target.precision) ? "" : "its rounding is not accurate enough";
}

Expr Rounding::rowStep(Expr sumOfSquares, Expr largestSquare) const {
  // Squares below FLT_MIN were lost. A NaN is in the sum, which as `max`'s second operand passes it on.
  const Expr square = max(largestSquare * std::pow(rowLength_ / kLargestOperand, 2), sumOfSquares);
  return apply(Op::Sqrt, {square + FLT_MIN * 64 * depth_}) * (1 / rowLength_);
}

Expr Rounding::rounded(Expr x, Expr factor) const {
  if (isFloat(operand_)) return cast(operand_, x * factor);
  // Added to this, a float rounds to a whole number, which then lies in its low bits.
  constexpr double kUnitsLast = 0x1.8p23;
  return cast(operand_, bitcast(DType::I32, fma(x, factor, kUnitsLast)));
}

Rounding::Columns Rounding::roundColumns(Val panels, int sideBySide) const {
  using namespace ops;
  const Ints depthAxis = {panels.rank() - 2};
  const Val squares = panels * panels;
  const Val square =
      max(reduce(squares, depthAxis, Reducer::Max) * std::pow(columnLength_ / kLargestOperand, 2),
          reduce(squares, depthAxis, Reducer::Sum));
  const Val steps = sqrt(square + FLT_MIN * depth_) / columnLength_;
  const Val operands = cast(isFloat(operand_) ? panels / steps : round(panels / steps), operand_);
  return {sideBySide > 1 ? interleaveRows(operands, sideBySide) : operands, steps};
}

EvenWeight withEvenChannels(Val weight, const Ints& axes) {
  using namespace ops;
  // The weights of a dead channel are often too small to be squared as floats.
  const Val wide = cast(weight, DType::F64);
  const Val lengths = cast(sqrt(reduce(wide * wide, axes, Reducer::Sum)), DType::F32);
  // A subnormal gain would slow every multiplication by it.
  const Val gains = select(lengths < kLeastGain, 0, lengths);
  return {cast(weight, DType::F32) / max(gains, kLeastGain), gains};
}

EvenWeight evenConvWeight(GraphBuilder& g, const Node& conv) {
  const Val weight = g.wrap(conv.inputs[1]);
  const int64_t groups = conv.integer("groups");
  const Shape grouped = {groups, weight.dim(0) / groups, weight.dim(1), Window::of(conv).taps()};
  const auto [even, gains] = withEvenChannels(ops::reshape(weight, grouped), {1, 3});
  return {ops::reshape(even, weight.shape()),
          ops::reshape(gains, withDim(Shape(weight.rank(), 1), 1, groups * weight.dim(1)))};
}

Val withRoundedWeight(OpName op, const Node& node, Val operands, Val gains, Val steps, Attrs extra) {
  extra.insert(node.attrs.begin(), node.attrs.end());
  extra["shape"] = node.output()->shape();
  GraphBuilder& g = operands.builder();
  return g.addLike(node, op, {g.wrap(node.inputs[0]), operands, gains, steps}, std::move(extra));
}

std::string refuseRounding(const Node& node, Expr channels, DType operand, const Target& target) {
  if (target.precision == Precision::Fp32) return "it is kept in fp32";
  if (node.inputs[1]->constant() == nullptr) return "the weight is not a constant";
  if (!channels.isConst() || dotsOf(operand, channels.value()).empty())
    return "the input channels do not pair up";
  return refuseUnlessSingle(node);
}

double roundingCycles(DType operand) {
  return operand == DType::BF16 ? 3.5 : operand == DType::F16 ? 1.75 : 1.5;
}

}  // namespace kiln::cpu
