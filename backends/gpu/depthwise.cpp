// Depthwise conv, channels-last. A thread computes a few channels of a few neighbouring outputs along the
// last axis, and loads each input that their windows share only once.
#include <map>

#include "backends/gpu/conv_shape.h"
#include "backends/gpu/cost_model.h"
#include "backends/gpu/schedules.h"
#include "lib/graph/packed_ops.h"

namespace kiln::gpu {
namespace {

class Strip {
 public:
  /// `first` is the index of its first output.
  Strip(Kernel& kernel, LoopBuilder& code, Exprs first)
      : kernel_(kernel),
        code_(code),
        conv_(kernel.node),
        last_(conv_.window.rank() - 1),
        first_(std::move(first)) {
    for (int64_t i = 0; i < kernel.knob("outputs"); ++i)
      sums_.push_back(code.declare("sum", constant(DType::F32, 0), first_[1]->lanes));
  }

  void accumulate() {
    const Shape outerTaps = toShape({conv_.window.kernel.begin(), conv_.window.kernel.end() - 1});
    code_.loops("tap", outerTaps, [&](const Exprs& outer) {
      std::map<int64_t, Expr> inputs;  // By distance from the first.
      for (int64_t tap = 0; tap < conv_.window.kernel[last_]; ++tap) {
        const Expr flatTap = flatten(outer, outerTaps) * conv_.window.kernel[last_] + tap;
        const Expr weight = kernel_.ports.load(code_, 1, {0, 0, flatTap, first_[1]});
        for (int64_t i = 0; i < std::ssize(sums_); ++i) {
          const int64_t distance = i * conv_.window.strides[last_] + tap * conv_.window.dilations[last_];
          if (!inputs.contains(distance)) inputs[distance] = loadInput(outer, distance);
          code_.assign(sums_[i], fma(inputs[distance], weight, code_.read(sums_[i])));
        }
      }
    });
  }

  void store() {
    for (int64_t i = 0; i < std::ssize(sums_); ++i) {
      Exprs index = first_;
      index.back() = index.back() + i;
      kernel_.ports.store(code_, index, code_.read(sums_[i]), index.back() < conv_.positions.back());
    }
  }

 private:
  Expr loadInput(const Exprs& outerTap, int64_t distance) {
    Exprs index = {first_[0], first_[1] / conv_.outPerGroup};
    for (int axis = 0; axis < last_; ++axis)
      index.push_back(conv_.window.source(axis, first_[axis + 2], outerTap[axis]));
    index.push_back(conv_.window.source(last_, first_.back(), 0) + distance);
    // The last strip may reach further than any window does.
    return kernel_.ports.load(code_, 0, index, conv_.isInside(index) && index.back() < conv_.input.back());
  }

  Kernel& kernel_;
  LoopBuilder& code_;
  ConvShape conv_;
  int last_;
  Exprs first_;
  std::vector<Register> sums_;
};

class DepthwiseConv : public Implementation {
 public:
  explicit DepthwiseConv(std::string name) : Implementation(std::move(name), "conv") {}

  std::string refusal(const Node& node, const Target& target) const override {
    constexpr int64_t kWidestKernel = 32;
    const Shape& weight = node.inputs[1]->shape();
    if (!ConvShape::isKnown(node) || weight[1] != 1) return "each group must have one input channel";
    if (weight.back().value() > kWidestKernel) return "the kernel is too wide to unroll";
    return Arithmetic::refusal(Engine::Fma, node.output()->dtype(), target);
  }

  std::vector<Config> configs(const Node&, const Target&) const override {
    return {{{"outputs", 1}}, {{"outputs", 2}}, {{"outputs", 4}}};
  }

  // Longer strips load less, but leave fewer threads to hide the latency.
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    constexpr double kThreadsToFill = 1024, kCacheSpeedup = 8;
    const ConvShape conv(node);
    const auto outputs = static_cast<double>(config.at("outputs")),
               width = static_cast<double>(conv.window.kernel.back());
    const auto elements = static_cast<double>(typicalValue(node.output()->type.size()));
    const double loadsPerTap =
        (2 * width + (outputs - 1) * static_cast<double>(conv.window.strides.back())) / (outputs * width);
    const double cached =
        elements * static_cast<double>(conv.window.taps()) * loadsPerTap * sizeof(float) / kCacheSpeedup;
    const double idleness =
        std::max(1.0, kThreadsToFill * target.gpu.multiprocessors / (elements / 4 / outputs));
    return streamSeconds(trafficOf(node) + cached * std::min(idleness, outputs * outputs), target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    const Val weight = g.wrap(node.inputs[1]);
    return ops::withPreparedWeight("packed_conv", node,
                                   ops::packConvWeight(weight, 1, weight.dim(0).value()));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? std::optional(channelsLast(node).order) : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }

  void schedule(Kernel& kernel) const override {
    TensorType strips{DType::F32, kernel.node.output()->shape(), channelsLast(kernel.node)};
    strips.shape.back() = ceilDiv(strips.shape.back(), kernel.knob("outputs"));
    mapOver(kernel, "depthwise", strips, strips.shape[1] != 1, [&](LoopBuilder& code, Exprs first, Expr) {
      first.back() = first.back() * kernel.knob("outputs");
      Strip strip(kernel, code, first);
      strip.accumulate();
      strip.store();
    });
  }
};

}  // namespace

std::unique_ptr<Implementation> depthwiseConv(std::string name) {
  return std::make_unique<DepthwiseConv>(std::move(name));
}

}  // namespace kiln::gpu
