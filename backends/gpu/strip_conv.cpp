// Channels-last conv with no shared memory: depthwise on every GPU, and any conv where textures do the
// caching.
//
// A thread computes four channels of a few neighbouring outputs along the last axis, and loads each input
// that their windows share only once.
#include <map>
#include <numeric>

#include "backends/gpu/conv_shape.h"
#include "backends/gpu/cost_model.h"
#include "backends/gpu/matrix_operand.h"
#include "lib/graph/packed_ops.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kLanes = 4;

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
    Shape extents = toShape(conv_.window.kernel);
    extents.back() = conv_.inPerGroup / inputsAtOnce();
    code_.loops("k", extents, [&](const Exprs& at) {
      addRowOfTaps({at.begin(), at.end() - 1}, at.back() * inputsAtOnce());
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
  bool isDepthwise() const { return conv_.inPerGroup == 1; }
  int inputsAtOnce() const { return static_cast<int>(std::gcd(conv_.inPerGroup, kLanes)); }

  /// `channel` counts within the group.
  void addRowOfTaps(const Exprs& outerTap, Expr channel) {
    std::map<int64_t, Expr> inputs;  // By distance from the first.
    for (int64_t tap = 0; tap < conv_.window.kernel[last_]; ++tap) {
      const Expr k =
          flatten(joined(outerTap, {tap}), toShape(conv_.window.kernel)) * conv_.inPerGroup + channel;
      for (int j = 0; j < inputsAtOnce(); ++j) {
        const Expr weight = kernel_.ports.load(code_, 1, {0, 0, k + j, first_[1]});
        for (int64_t i = 0; i < std::ssize(sums_); ++i) {
          const int64_t distance = i * conv_.window.strides[last_] + tap * conv_.window.dilations[last_];
          if (!inputs.contains(distance)) inputs[distance] = loadInput(outerTap, channel, distance);
          const Expr input = isDepthwise() ? inputs[distance] : extract(inputs[distance], j);
          code_.assign(sums_[i], fma(input, weight, code_.read(sums_[i])));
        }
      }
    }
  }

  /// Depthwise, the lanes follow the output's channels; otherwise they are terms of each sum.
  Expr loadInput(const Exprs& outerTap, Expr channel, int64_t distance) {
    const Expr group =
        (isDepthwise() ? first_[1] : first_[1] - laneIndex(first_[1]->lanes)) / conv_.outPerGroup;
    Exprs index = {first_[0], group * conv_.inPerGroup + channel + laneIndex(inputsAtOnce())};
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

class StripConv : public Implementation {
 public:
  StripConv(std::string name, bool isDepthwise)
      : Implementation(std::move(name), "conv"), isDepthwise_(isDepthwise) {}

  std::string refusal(const Node& node, const Target& target) const override {
    constexpr int64_t kWidestKernel = 32;
    const Shape& weight = node.inputs[1]->shape();
    if (!ConvShape::isKnown(node)) return "the number of channels is not fixed";
    if (isDepthwise_ != (weight[1] == 1))
      return isDepthwise_ ? "each group must have one input channel" : "it is depthwise";
    if (!isDepthwise_ && ConvShape(node).outPerGroup % std::gcd(weight[0].value(), kLanes) != 0)
      return "a thread's channels would span groups";
    if (weight.back().value() > kWidestKernel) return "the kernel is too wide to unroll";
    return Arithmetic::refusal(Engine::Fma, node.output()->dtype(), target);
  }

  std::vector<Config> configs(const Node&, const Target&) const override {
    return {{{"outputs", 1}}, {{"outputs", 2}}, {{"outputs", 4}}, {{"outputs", 7}}};
  }

  // Longer strips load less, but leave fewer threads to hide the latency.
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    constexpr double kThreadsToFill = 1024, kCacheSpeedup = 8;
    const ConvShape conv(node);
    const auto outputs = static_cast<double>(config.at("outputs")),
               width = static_cast<double>(conv.window.kernel.back());
    Shape padded = node.output()->shape();
    padded.back() = roundUp(padded.back(), config.at("outputs"));
    const auto elements = static_cast<double>(typicalValue(product(padded)));
    const double loadsPerTap =
        (2 * width + (outputs - 1) * static_cast<double>(conv.window.strides.back())) / (outputs * width);
    const double cached = elements * static_cast<double>(conv.window.taps() * conv.inPerGroup) * loadsPerTap *
                          sizeof(float) / kCacheSpeedup;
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
    // A few channels, such as a picture's three, are loaded one by one in any layout.
    return input == 0 && ConvShape(node).input[1].value() >= kLanes ? std::optional(channelsLast(node).order)
                                                                    : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }

  void schedule(Kernel& kernel) const override {
    TensorType strips{DType::F32, kernel.node.output()->shape(), channelsLast(kernel.node)};
    strips.shape.back() = ceilDiv(strips.shape.back(), kernel.knob("outputs"));
    mapOver(kernel, "strips", strips, strips.shape[1] != 1, [&](LoopBuilder& code, Exprs first, Expr) {
      first.back() = first.back() * kernel.knob("outputs");
      Strip strip(kernel, code, first);
      strip.accumulate();
      strip.store();
    });
  }

 private:
  bool isDepthwise_;
};

}  // namespace

std::unique_ptr<Implementation> depthwiseConv(std::string name) {
  return std::make_unique<StripConv>(std::move(name), true);
}
std::unique_ptr<Implementation> stripConv(std::string name) {
  return std::make_unique<StripConv>(std::move(name), false);
}

}  // namespace kiln::gpu
