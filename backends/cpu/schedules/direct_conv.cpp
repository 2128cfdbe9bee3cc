// A convolution of any rank, stride, dilation and grouping as a contraction: see conv_shape.h.
#include "backends/cpu/schedules/contraction.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::cpu {
namespace {

// With fewer channels than this, copying each tap's few values would cost as much as multiplying them. The
// input is padded once instead, and read where it lies, in whatever layout it has.
constexpr int64_t kFewChannels = 8;

bool hasFewChannels(const Node& node) {
  const Expr channels = node.inputs[0]->shape()[1];
  return typicalValue(channels) < kFewChannels && (!isIntegerProduct(node) || node.integer("groups") == 1);
}

// How far the window reaches past the input, before and after each axis.
std::pair<Exprs, Exprs> overhangOf(const Node& node) {
  const Window window = Window::of(node);
  Exprs before(2, 0);
  Exprs after(2, 0);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Expr last = window.source(axis, window.size[axis] - 1, window.filter[axis] - 1);
    before.push_back(max(window.pads[axis], 0));
    after.push_back(max(last + 1 - node.inputs[0]->shape()[axis + 2], 0));
  }
  return {before, after};
}

Val withPaddedInput(GraphBuilder& g, const Node& node, Val weight, const DotProduct& dot) {
  const auto [before, after] = overhangOf(node);
  Exprs pads = Window::of(node).pads;
  for (size_t axis = 0; axis < pads.size(); ++axis) pads[axis] = pads[axis] - before[axis + 2];
  const Val x = g.wrap(node.inputs[0]);
  if (!isIntegerProduct(node))
    return ops::withPreparedWeight("packed_conv", node, weight, {{"pads", pads}},
                                   ops::pad(x, g.scalar(x.dtype(), 0), before, after));
  return ops::withPreparedWeight("packed_conv", node, weight,
                                 {{"pads", pads}, {"channels", x.dim(1).value()}},
                                 ops::packInputChannels(g, node, dot.left, dot.depth, before, after));
}

// The caller's tensor must be copied to lie channels-last, and a strided 1x1 conv needs only a part of it.
bool skipsMostOfAnInput(const Node& node) {
  const Window window = Window::of(node);
  const auto [before, after] = overhangOf(node);
  return node.inputs[0]->producer == nullptr && window.taps() == 1 && elementCount(window.strides) > 1 &&
         window.pads == Exprs(window.rank(), 0) && before == after;
}

Val withSlicedInput(GraphBuilder& g, const Node& node, Val weight) {
  const Window window = Window::of(node);
  const Val x = g.wrap(node.inputs[0]);
  const Val read = ops::slice(x, Exprs(x.rank(), 0), joined({1, 1}, toShape(window.strides)),
                              joined({x.dim(0), x.dim(1)}, window.size));
  return ops::withPreparedWeight("packed_conv", node, weight, {{"strides", Ints(window.rank(), 1)}}, read);
}

class ConvContraction : public Contraction {
 public:
  ConvContraction(const Node& node, bool bySample, std::optional<DType> roundedTo)
      : conv_(node), bySample_(bySample) {
    operand = roundedTo;
    batch = bySample ? Shape{conv_.positions[0], conv_.groups} : Shape{conv_.groups};
    rows = product(bySample ? conv_.window.size : conv_.positions);
    columns = conv_.outPerGroup;
    channels = conv_.inPerGroup;
    taps = conv_.window.filter;
    const auto [before, after] = overhangOf(node);
    leftIsBytes = isByte(node.inputs[0]->dtype());
    mayUseTiles = !hasFewChannels(node);
    leftIsPadded = !hasFewChannels(node) && (before != after || before != Exprs(before.size(), 0));
  }

  Element left(const Exprs& batch, Expr row, const Exprs& tap, Expr channel) const override {
    const Exprs index = conv_.inputAt(batch.back(), positionOf(batch, row), tap, channel);
    return {index, !leftIsPadded || conv_.isInside(index)};
  }

  Exprs right(const Exprs& batch, Expr panel, Expr k, Expr column) const override {
    return {batch.back(), panel, k, column};
  }

  Exprs output(const Exprs& batch, Expr row, Expr column) const override {
    return conv_.outputAt(batch.back(), positionOf(batch, row), column);
  }

 private:
  Exprs positionOf(const Exprs& batch, Expr row) const {
    return bySample_ ? joined({batch[0]}, unflatten(row, conv_.window.size))
                     : unflatten(row, conv_.positions);
  }

  const ConvShape conv_;
  const bool bySample_;
};

class DirectConv : public ContractionImplementation {
 public:
  using ContractionImplementation::ContractionImplementation;

  std::string refusal(const Node& node, const Target& target) const override {
    if (!ConvShape::isKnown(node)) return "the weight's shape is symbolic";
    return operand_ && hasFewChannels(node) ? "the input has too few channels"
                                            : refuseArithmetic(node, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const TileShape tile = TileShape::of(node.choice.config, target);
    const DotProduct& dot = *tile.dot;
    const auto problem = contractionOf(node, false);
    const auto pack = [&](Val weight, int64_t depth) {
      return ops::packConvWeight(problem->padded(weight, 1, dot), node.integer("groups"), tile.columns(),
                                 depth);
    };
    if (operand_) {
      const auto [even, gains] = evenConvWeight(g, node);
      const auto [operands, steps] = problem->rounding().roundColumns(pack(even, 1), dot.depth);
      return withRoundedWeight("packed_conv", node, operands, gains, steps);
    }
    Val weight = pack(g.wrap(node.inputs[1]), dot.depth);
    if (isIntegerProduct(node)) weight = ops::cast(weight, dot.right);
    const Val sums = hasFewChannels(node)       ? withPaddedInput(g, node, weight, dot)
                     : skipsMostOfAnInput(node) ? withSlicedInput(g, node, weight)
                                                : ops::withPreparedWeight("packed_conv", node, weight);
    return ops::withoutZeroPoint(sums, node, dot.left);
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    if (input > 0) return Ints{};
    return hasFewChannels(node) ? std::nullopt : std::optional(outputLayout(node).order);
  }

  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }

  Prologue prologue(const Node& node, int input) const override {
    return input == 0 && Window::of(node).taps() == 1 && !hasFewChannels(node) ? Prologue::Elementwise
                                                                               : Prologue::Views;
  }

  // A small output is still in cache afterwards, and its tasks should follow the thread count.
  bool gathersMoments(const Node& node) const override {
    constexpr int64_t kFewPositions = 4096;
    return node.integer("groups") == 1 && typicalValue(product(Window::of(node).size)) > kFewPositions;
  }

 private:
  std::unique_ptr<Contraction> contractionOf(const Node& node, bool bySample) const override {
    return std::make_unique<ConvContraction>(node, bySample, operand_);
  }
};

}  // namespace

std::unique_ptr<Implementation> directConv(std::string name, OpName op, std::optional<DType> operand) {
  return std::make_unique<DirectConv>(std::move(name), op, operand);
}

}  // namespace kiln::cpu
