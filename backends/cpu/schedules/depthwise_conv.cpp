// A depthwise convolution as a stencil with channels in the lanes. A task computes one line of the output, a
// run of `width` neighbours at a time, so that each input vector is loaded once for all the outputs it feeds.
//
// A conv with small groups is the same stencil, run once for each channel of a group: every lane takes that
// channel of its own group, by a broadcast or a shuffle, so no lane multiplies zeros.
#include <map>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/packed_ops.h"

namespace kiln::cpu {
namespace {

// A line of taps is unrolled.
constexpr int64_t kLongestKernel = 64;

class StencilSchedule {
 public:
  explicit StencilSchedule(Kernel& kernel)
      : kernel_(kernel),
        window_(Window::of(kernel.node)),
        input_(kernel.node.inputs[0]->shape()),
        last_(window_.rank() - 1),
        lanes_(floatLanes(kernel.target)),
        groupSize_((input_[1] / kernel.node.integer("groups")).value()),
        runs_(Chunks::evenly(window_.size[last_], kernel.knob("width"))) {
    if (!runs_.size.isConst()) runs_.size = kernel.knob("width");
  }

  void emit() {
    Shape lines = window_.size;
    lines.pop_back();
    lines.insert(lines.begin(), input_[0]);
    kernel_.stage("stencil", product(lines), 1, [&](LoopBuilder& code, Expr block, Expr) {
      code_ = &code;
      line_ = unflatten(block, lines);
      sums_ = code.allocate("sums", DType::F32, Scope::Private, runs_.size * lanes_);
      emitRuns();
    });
  }

 private:
  Expr isInterior(Expr run) const {
    const Expr end = runs_.begin(run + 1);
    return window_.source(last_, runs_.begin(run), 0) >= 0 && end <= runs_.total &&
           window_.source(last_, end - 1, window_.kernel[last_] - 1) < input_.back();
  }

  // Where sizes are known, each run at an edge gets code of its own, which leaves out the taps in the
  // padding.
  void emitRuns() {
    LoopBuilder& code = *code_;
    constexpr int64_t kMostEdgeRuns = 4;
    if (const auto count = runs_.count().asInt(); count && isInterior(0).isConst()) {
      int64_t begin = 0;
      int64_t end = *count;
      while (begin < end && isInterior(begin) == false) ++begin;
      while (begin < end && isInterior(end - 1) == false) --end;
      if (*count - (end - begin) <= kMostEdgeRuns) {
        for (int64_t run = 0; run < begin; ++run) emitRun(run, false);
        code.loop("run", begin, end, [&](Expr run) { emitRun(run, true); });
        for (int64_t run = end; run < *count; ++run) emitRun(run, false);
        return;
      }
    }
    code.loop("run", runs_.count(), [&](Expr run) {
      code.when(isInterior(run), [&] { emitRun(run, true); }, [&] { emitRun(run, false); });
    });
  }

  void emitRun(Expr run, bool interior) {
    LoopBuilder& code = *code_;
    const Expr length = interior ? runs_.size : runs_.length(run);
    vectorLoop(code, "channel", input_[1], lanes_, [&](Expr channel, Expr mask) {
      std::vector<Register> sums;
      for (int64_t i = 0; i < length.asInt().value_or(runs_.size.value()); ++i)
        sums.push_back(code.declare("sum", constant(DType::F32, 0), lanes_));
      const Shape outerTaps = toShape({window_.kernel.begin(), window_.kernel.end() - 1});
      code.loops("tap", outerTaps, [&](const Exprs& tap) {
        Exprs source = {line_[0], channel};
        Expr inside = true;
        for (int axis = 0; axis < last_; ++axis) {
          source.push_back(window_.source(axis, line_[axis + 1], tap[axis]));
          inside = inside && source.back() >= 0 && source.back() < input_[axis + 2];
        }
        code.when(inside, [&] {
          const auto add = [&](Expr member) {
            addLineOfTaps(sums, source, flatten(tap, outerTaps), member, runs_.begin(run), mask, interior);
          };
          if (groupSize_ >= lanes_) return code.loop("member", groupSize_, add);
          for (int64_t member = 0; member < groupSize_; ++member) add(member);
        });
      });
      for (size_t i = 0; i < sums.size(); ++i)
        code.store(sums_, i * lanes_ + laneIndex(lanes_), code.read(sums[i]));
      code.loop(
          "output", length,
          [&](Expr i) {
            Exprs index = line_;
            index.insert(index.begin() + 1, channel);
            index.push_back(runs_.begin(run) + i);
            kernel_.ports.store(code, index, code.load(sums_, i * lanes_ + laneIndex(lanes_)), mask);
          },
          static_cast<int>(length.asInt().value_or(1)));
    });
  }

  // In each lane, the input channel numbered `member` in that lane's group.
  Expr loadMember(Exprs source, Expr member, Expr mask) {
    if (groupSize_ >= lanes_) source[1] = source[1] / groupSize_ * groupSize_ + member;
    const Expr x = kernel_.ports.load(*code_, 0, source, mask);
    if (groupSize_ == 1 || groupSize_ >= lanes_) return x;
    Exprs chosen;
    for (int lane = 0; lane < lanes_; ++lane)
      chosen.push_back(extract(x, lane / groupSize_ * groupSize_ + member.value()));
    return pack(chosen);
  }

  void addLineOfTaps(const std::vector<Register>& sums, Exprs source, Expr line, Expr member, Expr first,
                     Expr mask, bool interior) {
    LoopBuilder& code = *code_;
    const int64_t taps = window_.kernel[last_];
    const Expr channel = source[1];
    std::map<int64_t, std::vector<std::pair<size_t, int64_t>>> usesByOffset;
    Exprs weights;
    for (int64_t tap = 0; tap < taps; ++tap) {
      weights.push_back(kernel_.ports.load(
          code, 1, {0, channel / lanes_, (line * taps + tap) * groupSize_ + member, channel % lanes_}));
      for (size_t i = 0; i < sums.size(); ++i)
        usesByOffset[i * window_.strides[last_] + tap * window_.dilations[last_]].emplace_back(i, tap);
    }
    source.emplace_back();
    for (const auto& [offset, uses] : usesByOffset) {
      source.back() = window_.source(last_, first, 0) + offset;
      const Expr inside = interior || (source.back() >= 0 && source.back() < input_.back());
      if (inside == false) continue;
      const Expr x = loadMember(source, member, mask && inside);
      for (const auto& [i, tap] : uses) code.assign(sums[i], fma(x, weights[tap], code.read(sums[i])));
    }
  }

  Kernel& kernel_;
  const Window window_;
  const Shape input_;
  const int last_, lanes_;
  const int64_t groupSize_;
  Chunks runs_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs line_;
  Buffer sums_;
};

class DepthwiseConv : public Implementation {
 public:
  DepthwiseConv() : Implementation("cpu.conv.depthwise", "conv") {}

  std::string refusal(const Node& node, const Target& target) const override {
    const Shape& weight = node.inputs[1]->shape();
    if (!isStatic(weight)) return "the weight's shape is symbolic";
    const int64_t groupSize = weight[1].value();
    if (node.integer("groups") == 1 && groupSize > 1) return "the conv is not grouped";
    if (weight[0] != node.integer("groups") * groupSize)
      return "a group has more or fewer outputs than inputs";
    if (groupSize % floatLanes(target) != 0 && floatLanes(target) % groupSize != 0)
      return "groups do not line up with vectors";
    if (Window::of(node).kernel.back() > kLongestKernel) return "the kernel is too long to unroll";
    return refuseUnlessSingle(node);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    // With a stride, neighbours share few inputs, and a long run only spreads its loads over more lines.
    const Window window = Window::of(node);
    const int64_t longest = window.strides.back() > 1 ? 4 : 8;
    return {
        {{"width", std::clamp<int64_t>(target.cpu.vectorRegisters - 2 - window.kernel.back(), 4, longest)}}};
  }

  double seconds(const Node& node, const Config&, const Target& target) const override {
    const TensorType& output = node.output()->type;
    const double vectors =
        typical(output.size() / output.shape[1] * ceilDiv(output.shape[1], floatLanes(target)));
    return vectors * (0.7 * Window::of(node).taps() * typical(node.inputs[1]->shape()[1]) + 2) /
           kCyclesPerSecond;
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target&) const override {
    return varied(config, {{"width", {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14}}});
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    return ops::withPreparedWeight("packed_conv", node,
                                   ops::packConvWeight(g.wrap(node.inputs[1]), 1, floatLanes(target)));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? outputLayout(node).order : Ints{};
  }
  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }
  void schedule(Kernel& kernel) const override { StencilSchedule(kernel).emit(); }
};

}  // namespace

const Implementation* depthwiseConv() {
  static const DepthwiseConv implementation;
  return &implementation;
}

}  // namespace kiln::cpu
