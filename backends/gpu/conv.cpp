// Direct conv as an implicit GEMM, for any rank, stride, dilation and number of groups.
//
// A row is one output position on the fused axis N·D·H·W, so batch 1 still fills the GPU. A column is an
// output channel. Along k come the taps, and within a tap the input channels, which lie side by side
// channels-last.
#include "backends/gpu/conv_shape.h"
#include "backends/gpu/gemm_implementation.h"
#include "backends/gpu/schedules.h"

namespace kiln::gpu {
namespace {

class ImplicitGemmConv : public GemmImplementation {
 public:
  ImplicitGemmConv(std::string name, Engine engine) : GemmImplementation(std::move(name), "conv", engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (!ConvShape::isKnown(node)) return "the number of channels is not fixed";
    return Arithmetic::refusal(engine_, node.output()->dtype(), target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val weight = arithmeticOf(node, target).narrow(g.wrap(node.inputs[1]));
    const Val panels = ops::packConvWeight(weight, node.integer("groups"), node.choice.config.at("tile_n"));
    return withWeight("packed_conv", node, panels, Window::of(node).taps(), target);
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    // With fewer channels, loads are scalar in any layout.
    return input == 0 && ConvShape(node).inPerGroup >= 4 ? std::optional(channelsLast(node).order)
                                                         : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }

  void schedule(Kernel& kernel) const override {
    const ConvShape conv(kernel.node);
    const auto loadInput = [&](LoopBuilder& code, Expr group, Expr row, Expr k, Expr lane, Expr mask) {
      const Exprs output = unflatten(row, conv.positions),
                  tap = unflatten(k / conv.inPerGroup, toShape(conv.window.kernel));
      Exprs index = {output[0], group * conv.inPerGroup + k % conv.inPerGroup + lane};
      for (int axis = 0; axis < conv.window.rank(); ++axis)
        index.push_back(conv.window.source(axis, output[axis + 1], tap[axis]));
      return kernel.ports.load(code, 0, index, mask && conv.isInside(index));
    };
    const auto store = [&](LoopBuilder& code, Expr group, Expr row, Expr channel, Expr value, Expr mask) {
      Exprs index = unflatten(row, conv.positions);
      index.insert(index.begin() + 1, group * conv.outPerGroup + channel);
      kernel.ports.store(code, index, value, mask);
    };
    const GemmOperand weights = panelsOfWeights(
        kernel, [](Expr group, Expr panel, Expr k, Expr column) { return Exprs{group, panel, k, column}; });
    scheduleGemm(kernel,
                 {conv.groups,
                  product(conv.positions),
                  conv.outPerGroup,
                  conv.window.taps() * conv.inPerGroup,
                  {true, conv.inPerGroup, loadInput},
                  weights,
                  store},
                 arithmeticOf(kernel.node, kernel.target));
  }

 private:
  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    const Arithmetic arithmetic = arithmeticOf(node, target);
    return {conv.groups,      typicalValue(product(conv.positions)),
            conv.outPerGroup, conv.window.taps() * conv.inPerGroup,
            arithmetic,       trafficOf(node),
            conv.inPerGroup,  arithmetic.chunk()};
  }
};

}  // namespace

std::unique_ptr<Implementation> implicitGemmConv(std::string name, Engine engine) {
  return std::make_unique<ImplicitGemmConv>(std::move(name), engine);
}

}  // namespace kiln::gpu
