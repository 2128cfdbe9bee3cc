// Channels-last conv with no shared memory: depthwise on every GPU, and any conv on one with textures.
//
// A thread computes four channels of a few neighbouring outputs along the last axis, and loads each input
// that their windows share only once. It may take several such strips, one below the other, which share their
// weights. Bytes lose their zero point as they are loaded, and are multiplied in 32 bits.
#include <map>
#include <numeric>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/matrix_operand.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kLanes = 4;

/// The outputs of one thread. The knobs are `outputs` for one strip, or `rows` and `columns` for several.
struct Patch {
  int64_t rows, columns;

  explicit Patch(const Config& config)
      : rows(config.contains("rows") ? config.at("rows") : 1),
        columns(config.at(config.contains("rows") ? "columns" : "outputs")) {}

  /// For each axis of an output of `rank`.
  Ints extents(size_t rank) const {
    Ints all(rank, 1);
    all[rank - 2] = rows;
    all[rank - 1] = columns;
    return all;
  }

  Shape countIn(Shape output) const {
    const Ints sizes = extents(output.size());
    for (size_t axis = 0; axis < output.size(); ++axis) output[axis] = ceilDiv(output[axis], sizes[axis]);
    return output;
  }
};

class Strips {
 public:
  /// `first` is the index of the first output, and `exists` says which of its channels there are.
  Strips(Kernel& kernel, LoopBuilder& code, Exprs first, Expr exists)
      : kernel_(kernel),
        code_(code),
        conv_(kernel.node),
        patch_(kernel.node.choice.config),
        last_(conv_.window.rank() - 1),
        first_(std::move(first)),
        exists_(exists) {
    for (int64_t i = 0; i < patch_.rows * patch_.columns; ++i)
      sums_.push_back(code.declare("sum", constant(sumType(), 0), first_[1]->lanes));
  }

  void accumulate() {
    const int64_t rest = conv_.inPerGroup % inputsAtOnce();
    code_.loops("tap", leadingDims(toShape(conv_.window.filter), 1), [&](const Exprs& tap) {
      code_.loop("k", conv_.inPerGroup / inputsAtOnce(),
                 [&](Expr k) { addRowOfTaps(tap, k * inputsAtOnce(), inputsAtOnce()); });
      addRowOfTaps(tap, conv_.inPerGroup - rest, rest);
    });
  }

  void store() {
    for (int64_t i = 0; i < std::ssize(sums_); ++i) {
      Exprs index = startOf(i / patch_.columns);
      index.back() = index.back() + i % patch_.columns;
      kernel_.ports.store(code_, index, code_.read(sums_[i]),
                          exists_ && hasRow(index) && index.back() < conv_.positions.back());
    }
  }

 private:
  DType sumType() const { return computeType(kernel_.node.output()->dtype()); }
  bool isDepthwise() const { return conv_.inPerGroup == 1; }
  int inputsAtOnce() const {
    return static_cast<int>(conv_.groups == 1 && !isDepthwise() ? kLanes
                                                                : std::gcd(conv_.inPerGroup, kLanes));
  }

  Exprs startOf(int64_t row) const {
    Exprs index = first_;
    index.end()[-2] = index.end()[-2] + row;
    return index;
  }
  Expr hasRow(const Exprs& output) const {
    return patch_.rows == 1 ? true : output.end()[-2] < conv_.positions.end()[-2];
  }

  /// Adds the terms of `count` channels, from `channel` within the group.
  void addRowOfTaps(const Exprs& outerTap, Expr channel, int64_t count) {
    std::map<std::pair<int64_t, int64_t>, Expr> inputs;  // By strip, and by distance from its first.
    for (int64_t tap = 0; tap < conv_.window.filter[last_]; ++tap) {
      const Expr k =
          flatten(joined(outerTap, {tap}), toShape(conv_.window.filter)) * conv_.inPerGroup + channel;
      for (int j = 0; j < count; ++j) {
        const Expr weight = cast(sumType(), kernel_.ports.load(code_, 1, {0, 0, k + j, first_[1]}));
        for (int64_t i = 0; i < std::ssize(sums_); ++i) {
          const int64_t row = i / patch_.columns;
          const int64_t distance =
              i % patch_.columns * conv_.window.strides[last_] + tap * conv_.window.dilations[last_];
          Expr& input = inputs[{row, distance}];
          if (!input.defined()) input = loadInput(startOf(row), outerTap, channel, distance);
          code_.assign(sums_[i],
                       fma(isDepthwise() ? input : extract(input, j), weight, code_.read(sums_[i])));
        }
      }
    }
  }

  /// Depthwise, the lanes follow the output's channels; otherwise they are terms of each sum.
  Expr loadInput(const Exprs& start, const Exprs& outerTap, Expr channel, int64_t distance) {
    const Expr group = (isDepthwise() ? start[1] : start[1] - laneIndex(start[1]->lanes)) / conv_.outPerGroup;
    const Expr term = channel + laneIndex(inputsAtOnce());
    Exprs index = {start[0], group * conv_.inPerGroup + term};
    for (int axis = 0; axis < last_; ++axis)
      index.push_back(conv_.window.source(axis, start[axis + 2], outerTap[axis]));
    index.push_back(conv_.window.source(last_, start.back(), 0) + distance);
    // The last strip may reach further than any window does.
    const Expr isInside = conv_.isInside(index) && hasRow(start) && index.back() < conv_.input.back();
    const Expr x =
        kernel_.ports.load(code_, 0, index, isInside && (isDepthwise() ? exists_ : term < conv_.inPerGroup));
    if (!isIntegerProduct(kernel_.node)) return x;
    return select(isInside, cast(DType::I32, x) - cast(DType::I32, kernel_.ports.load(code_, 2, {})), 0);
  }

  Kernel& kernel_;
  LoopBuilder& code_;
  ConvShape conv_;
  Patch patch_;
  int last_;
  Exprs first_;
  Expr exists_;
  std::vector<Register> sums_;
};

class StripConv : public Implementation {
 public:
  StripConv(std::string name, OpName op, bool isDepthwise)
      : Implementation(std::move(name), op), isDepthwise_(isDepthwise) {}

  std::string refusal(const Node& node, const Target& target) const override {
    constexpr int64_t kWidestFilter = 32;
    const Shape& weight = node.inputs[1]->shape();
    if (!ConvShape::isKnown(node)) return "the number of channels is not fixed";
    if (isDepthwise_ != (weight[1] == 1))
      return isDepthwise_ ? "each group must have one input channel" : "it is depthwise";
    if (weight.back().value() > kWidestFilter) return "the filter is too wide to unroll";
    return Arithmetic::refusal(Engine::Fma, node, target);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    std::vector<Config> all = {{{"outputs", 1}}, {{"outputs", 2}}, {{"outputs", 4}}, {{"outputs", 7}}};
    if (!target.gpu.prefersTextures() || node.output()->rank() < 4) return all;
    for (const auto& [rows, columns] : {std::pair(2, 1), {2, 2}, {2, 4}, {4, 2}})
      all.push_back({{"rows", rows}, {"columns", columns}});
    return all;
  }

  // Larger patches load less, but leave fewer threads to hide the latency.
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    constexpr double kThreadsToFill = 1024;  // All that the smallest multiprocessors hold.
    constexpr double kCacheSpeedup = 8;      // Assumed: of the L1 cache over memory.
    const ConvShape conv(node);
    const Patch patch(config);
    const auto outputs = static_cast<double>(patch.rows * patch.columns),
               width = static_cast<double>(conv.window.filter.back());
    const double elements =
        outputs * static_cast<double>(typicalValue(product(patch.countIn(node.output()->shape()))));
    const int64_t reach = conv.window.filter.back() + (patch.columns - 1) * conv.window.strides.back();
    const double loadsPerTap = (width + static_cast<double>(patch.rows * reach)) / (outputs * width);
    const double cached = elements * static_cast<double>(conv.window.taps() * conv.inPerGroup) * loadsPerTap *
                          sizeof(float) / kCacheSpeedup;
    const double idleness =
        std::max(1.0, kThreadsToFill * target.gpu.multiprocessors / (elements / 4 / outputs));
    return streamSeconds({trafficOf(node, target).bytes + cached * std::min(idleness, outputs * outputs)},
                         target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val weight = g.wrap(node.inputs[1]);
    const Expr panel = roundUp(weight.dim(0), target.gpu.prefersTextures() ? kLanes : 1);
    return ops::withPreparedWeight("packed_conv", node, ops::packConvWeight(weight, 1, panel.value()));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    // A few channels, such as a picture's three, are loaded one by one in any layout.
    return input == 0 && ConvShape(node).input[1].value() >= kLanes ? std::optional(channelsLast(node).order)
                                                                    : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }

  void schedule(Kernel& kernel) const override {
    const ConvShape conv(kernel.node);
    const Patch patch(kernel.node.choice.config);
    const TensorType patches{DType::F32, patch.countIn(kernel.node.output()->shape()),
                             channelsLast(kernel.node)};
    const bool lanesShareInputs = conv.groups == 1 || conv.outPerGroup % kLanes == 0;
    const bool vectorize = patches.shape[1] != 1 && (isDepthwise_ || lanesShareInputs);
    mapOver(kernel, "strips", patches, vectorize, [&](LoopBuilder& code, Exprs first, Expr exists) {
      const Ints extents = patch.extents(first.size());
      for (size_t axis = 0; axis < first.size(); ++axis) first[axis] = first[axis] * extents[axis];
      Strips strips(kernel, code, first, exists);
      strips.accumulate();
      strips.store();
    });
  }

 private:
  bool isDepthwise_;
};

}  // namespace

std::unique_ptr<Implementation> stripConv(std::string name, OpName op, bool isDepthwise) {
  return std::make_unique<StripConv>(std::move(name), op, isDepthwise);
}

}  // namespace kiln::gpu
