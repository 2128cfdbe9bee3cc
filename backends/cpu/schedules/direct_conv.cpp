// A convolution of any rank, stride, dilation and grouping as a contraction: a row is an output position of
// the whole batch, and a group is a product of its own.
#include "backends/cpu/schedules/contraction.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"

namespace kiln::cpu {
namespace {

// With fewer channels than this, copying each tap's few values would cost as much as multiplying them. The
// input is padded once instead, and read where it lies, in whatever layout it has.
constexpr int64_t kFewChannels = 8;

bool hasFewChannels(const Node& node) { return typicalValue(node.inputs[0]->shape()[1]) < kFewChannels; }

// How far the window reaches past the input, before and after each axis.
std::pair<Exprs, Exprs> overhangOf(const Node& node) {
  const Window window = Window::of(node);
  Exprs before(2, 0);
  Exprs after(2, 0);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Expr last = window.source(axis, window.size[axis] - 1, window.kernel[axis] - 1);
    before.push_back(max(window.pads[axis], 0));
    after.push_back(max(last + 1 - node.inputs[0]->shape()[axis + 2], 0));
  }
  return {before, after};
}

class ConvContraction : public Contraction {
 public:
  explicit ConvContraction(const Node& node)
      : window_(Window::of(node)), input_(node.inputs[0]->shape()), positions_(node.output()->shape()) {
    const int64_t groups = node.integer("groups");
    batch = {groups};
    columns = positions_[1] / groups;
    positions_.erase(positions_.begin() + 1);
    rows = product(positions_);
    channels = input_[1] / groups;
    taps = window_.kernel;
    const auto [before, after] = overhangOf(node);
    leftIsPadded = !hasFewChannels(node) && (before != after || before != Exprs(before.size(), 0));
  }

  Element left(const Exprs& group, Expr row, const Exprs& tap, Expr channel) const override {
    Element element{output(group, row, 0)};
    element.index[1] = group[0] * channels + channel;
    for (int axis = 0; axis < window_.rank(); ++axis) {
      const Expr position = element.index[axis + 2] =
          window_.source(axis, element.index[axis + 2], tap[axis]);
      if (leftIsPadded) element.inside = element.inside && position >= 0 && position < input_[axis + 2];
    }
    return element;
  }

  Exprs right(const Exprs& group, Expr panel, Expr k, Expr column) const override {
    return {group[0], panel, k, column};
  }

  Exprs output(const Exprs& group, Expr row, Expr column) const override {
    Exprs index = unflatten(row, positions_);
    index.insert(index.begin() + 1, group[0] * columns + column);
    return index;
  }

 private:
  Window window_;
  Shape input_, positions_;
};

class DirectConv : public ContractionImplementation {
 public:
  DirectConv() : ContractionImplementation("cpu.conv.direct", "conv") {}

  std::string refusal(const Node& node, const Target&) const override {
    return isStatic(node.inputs[1]->shape()) ? refuseUnlessSingle(node) : "the weight's shape is symbolic";
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const int panel = TileShape::of(node.choice.config, target).columns();
    const Val weight = ops::packConvWeight(g.wrap(node.inputs[1]), node.integer("groups"), panel);
    if (!hasFewChannels(node)) return ops::withPreparedWeight("packed_conv", node, weight);

    const auto [before, after] = overhangOf(node);
    Exprs pads = Window::of(node).pads;
    for (size_t axis = 0; axis < pads.size(); ++axis) pads[axis] = pads[axis] - before[axis + 2];
    const Val x = g.wrap(node.inputs[0]);
    const Val padded = ops::pad(x, g.scalar(x.dtype(), 0), before, after);
    return ops::withPreparedWeight("packed_conv", node, weight, {{"pads", pads}}, padded);
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    if (input == 1) return Ints{};
    return hasFewChannels(node) ? std::nullopt : std::optional(outputLayout(node).order);
  }

  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }

  Prologue prologue(const Node& node, int input) const override {
    return input == 0 && Window::of(node).taps() == 1 && !hasFewChannels(node) ? Prologue::Elementwise
                                                                               : Prologue::Views;
  }

 private:
  std::unique_ptr<Contraction> contractionOf(const Node& node) const override {
    return std::make_unique<ConvContraction>(node);
  }
};

}  // namespace

const Implementation* directConv() {
  static const DirectConv implementation;
  return &implementation;
}

}  // namespace kiln::cpu
