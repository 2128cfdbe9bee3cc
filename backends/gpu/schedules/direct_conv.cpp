// Direct conv as an implicit GEMM, for any rank, stride, dilation and number of groups.
//
// A row is one output position on the fused axis N·D·H·W, so batch 1 still fills the GPU. A column is an
// output channel. Along k come the taps, and within a tap the input channels, which are contiguous.
#include "backends/gpu/schedules/gemm_implementation.h"
#include "backends/gpu/schedules/schedules.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

int64_t depthOf(const ConvShape& conv, Arithmetic arithmetic) {
  return conv.window.taps() * divideUp(conv.inPerGroup, arithmetic.depth());
}

/// Bytes are padded with their zero point. Where that is 0, the load stays a plain copy.
Expr withPadding(Kernel& kernel, LoopBuilder& code, Expr loaded, Expr isInside) {
  if (!isIntegerProduct(kernel.node) || isInside == true) return loaded;
  const Expr zero = kernel.ports.load(code, 2, {});
  return zero.asInt() == 0 ? loaded : select(isInside, loaded, wordsOf(zero, 1));
}

GemmOperand unfoldedInput(Kernel& kernel, const ConvShape& conv, Arithmetic arithmetic) {
  const int64_t perTap = divideUp(conv.inPerGroup, arithmetic.depth());
  const auto load = [=, &kernel](LoopBuilder& code, Expr group, Expr row, Expr k, Expr lane, Expr mask) {
    const Exprs tap = unflatten(k / perTap, toShape(conv.window.filter));
    const Expr channel = k % perTap * arithmetic.depth() + arithmetic.elementLanes(lane);
    const Exprs index = conv.inputAt(group, unflatten(row, conv.positions), tap, channel);
    if (conv.inPerGroup % arithmetic.depth() != 0) mask = mask && channel < conv.inPerGroup;
    const Expr elements = kernel.ports.load(code, 0, index, mask && conv.isInside(index));
    return withPadding(kernel, code, arithmetic.joined(elements, lane), conv.isInside(index));
  };
  return {true, arithmetic.run(conv.inPerGroup), load};
}

class ImplicitGemmConv : public GemmConv {
 public:
  using GemmConv::GemmConv;

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Arithmetic arithmetic = arithmeticOf(node, target);
    const Val panels = ops::packConvWeight(g.wrap(node.inputs[1]), node.integer("groups"),
                                           node.choice.config.at("tile_n"), arithmetic.depth());
    return withPanels("packed_conv", node, panels, target);
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    // With fewer channels, loads are scalar in any layout.
    return input == 0 && ConvShape(node).inPerGroup >= 4 ? std::optional(channelsLast(node).order)
                                                         : std::nullopt;
  }
  Prologue prologue(const Node& node, int input) const override {
    return input == 0 && mayTakePrologue(node) && gainsByPrologue(node) ? Prologue::Elementwise
                                                                        : Prologue::Views;
  }
  bool gathersMoments(const Node& node) const override {
    const ConvShape conv(node);
    const Expr rowsPerSample = product({conv.positions.begin() + 1, conv.positions.end()});
    return engine_ != Engine::Fma && canGatherMoments(node) &&
           (conv.positions[0] == 1 || rowsPerSample % node.choice.config.at("part_m") == 0);
  }

  void schedule(Kernel& kernel) const override {
    const ConvShape conv(kernel.node);
    const Arithmetic arithmetic = arithmeticOf(kernel.node, kernel.target);
    const auto store = [&](LoopBuilder& code, Expr group, Expr row, Expr channel, Expr value, Expr mask) {
      return Stored{kernel.ports.store(code, conv.outputAt(group, unflatten(row, conv.positions), channel),
                                       value, mask),
                    mask};
    };
    const GemmOperand weights = panelsOfWeights(
        kernel, arithmetic,
        [](Expr group, Expr panel, Expr k, Expr column) { return Exprs{group, panel, k, column}; });
    scheduleGemm(kernel,
                 {{conv.groups, conv.rows(), conv.outPerGroup, store},
                  depthOf(conv, arithmetic),
                  unfoldedInput(kernel, conv, arithmetic),
                  weights},
                 arithmetic);
  }

 private:
  /// With more taps, each input is loaded too often.
  static bool mayTakePrologue(const Node& node) {
    return ConvShape(node).window.taps() == 1 && !isIntegerProduct(node);
  }

  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    const Arithmetic arithmetic = arithmeticOf(node, target);
    GemmProblem problem{conv.groups,
                        typicalValue(conv.rows()),
                        conv.outPerGroup,
                        depthOf(conv, arithmetic),
                        arithmetic,
                        trafficOf(node, target),
                        arithmetic.run(conv.inPerGroup),
                        arithmetic.chunk()};
    problem.prologueInstructions = mayTakePrologue(node) ? prologueInstructions(node) : 0;
    problem.gathersA = conv.window.taps() > 1;
    return problem;
  }
};

}  // namespace

std::unique_ptr<Implementation> implicitGemmConv(std::string name, OpName op, Engine engine,
                                                 const Target& target) {
  return std::make_unique<ImplicitGemmConv>(std::move(name), op, engine, target);
}

}  // namespace kiln::gpu
