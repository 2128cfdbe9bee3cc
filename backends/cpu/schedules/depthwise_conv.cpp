// A depthwise convolution as a stencil with channels in the lanes. A task computes one line of the output, a
// run of `width` neighbours at a time, so that each input vector is loaded once for all the outputs it feeds.
//
// A conv with small groups is the same stencil, run once for each channel of a group: every lane takes that
// channel of its own group, by a broadcast or a shuffle, so no lane multiplies zeros.
//
// On bytes, an instruction that multiplies pairs takes two neighbouring taps at once.
#include <map>

#include "backends/cpu/dot_product.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"

namespace kiln::cpu {
namespace {

// So that the last task leaves a thread idle for at most a quarter of the time.
constexpr int64_t kTasksPerThread = 3;
// A line of taps is unrolled.
constexpr int64_t kLongestFilter = 64;

const DotProduct& dotFor(const Node& node, const CpuSpec& cpu) {
  return isIntegerProduct(node) ? halfwordDot(cpu) : floatDot();
}

class StencilSchedule {
 public:
  explicit StencilSchedule(Kernel& kernel)
      : kernel_(kernel),
        dot_(dotFor(kernel.node, kernel.target.cpu)),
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
    // A small image has too few lines for many threads, which then share out the channels too.
    const Expr vectors = ceilDiv(input_[1], lanes_);
    channels_ = {vectors,
                 kernel_.parameter(
                     "channel_groups",
                     clamp(ceilDiv(kTasksPerThread * kernel_.threads, max(product(lines), 1)), 1, vectors))};
    if (kernel_.target.cpu.isBareMetal()) channels_.count = 1;
    kernel_.stage("stencil", product(lines) * channels_.count, 1, [&](LoopBuilder& code, Expr task, Expr) {
      code_ = &code;
      line_ = unflatten(task / channels_.count, lines);
      firstVector_ = code.let("first_vector", channels_.begin(task % channels_.count));
      endVector_ = code.let("end_vector", channels_.end(task % channels_.count));
      sums_ = code.allocate("sums", dot_.sum, Scope::Private, runs_.size * lanes_);
      emitRuns();
    });
  }

 private:
  Expr isInterior(Expr run) const {
    const Expr end = runs_.begin(run + 1);
    return window_.source(last_, runs_.begin(run), 0) >= 0 && end <= runs_.total &&
           window_.source(last_, end - 1, window_.filter[last_] - 1) < input_.back();
  }

  // Where sizes are known, each run at an edge gets code of its own, without the taps in the padding.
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

  void forEachVector(const VectorBody& body) {
    code_->loop("vector", firstVector_, endVector_, [&](Expr vector) {
      withStretch(*code_, vector, input_[1], 1, lanes_,
                  [&](const Stretch& stretch) { body(stretch.indices[0], stretch.masks[0]); });
    });
  }

  void emitRun(Expr run, bool interior) {
    LoopBuilder& code = *code_;
    const Expr length = interior ? runs_.size : runs_.length(run);
    forEachVector([&](Expr channel, Expr mask) {
      std::vector<Register> sums;
      for (int64_t i = 0; i < length.asInt().value_or(runs_.size.value()); ++i)
        sums.push_back(code.declare("sum", constant(dot_.sum, 0), lanes_));
      const Shape outerTaps = toShape({window_.filter.begin(), window_.filter.end() - 1});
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

  // The input at `source` as the instruction takes it, and zero outside.
  Expr loadOperand(const Exprs& source, Expr member, Expr mask, Expr inside) {
    if (isFloat(dot_.sum)) return loadMember(source, member, mask && inside);
    const DType wide = dot_.depth == 1 ? dot_.left : DType::I32;
    if (inside == false) return constant(wide, 0);
    const Expr zero = cast(wide, kernel_.ports.load(*code_, 2, {}));
    return select(inside, cast(wide, loadMember(source, member, mask && inside)) - zero, 0);
  }

  void addLineOfTaps(const std::vector<Register>& sums, Exprs source, Expr line, Expr member, Expr first,
                     Expr mask, bool interior) {
    LoopBuilder& code = *code_;
    const int64_t taps = window_.filter[last_];
    const int64_t steps = divideUp(taps, dot_.depth);
    const int64_t dilation = window_.dilations[last_];
    const Expr panel = source[1] / lanes_;
    std::map<int64_t, std::vector<std::pair<size_t, int64_t>>> usesByOffset;
    Exprs weights;
    for (int64_t step = 0; step < steps; ++step) {
      weights.push_back(kernel_.ports.load(code, 1,
                                           {0, extract(panel, 0), (line * steps + step) * groupSize_ + member,
                                            laneIndex(lanes_ * dot_.depth)}));
      for (size_t i = 0; i < sums.size(); ++i)
        usesByOffset[i * window_.strides[last_] + step * dot_.depth * dilation].emplace_back(i, step);
    }

    const auto position = [&](int64_t offset) { return window_.source(last_, first, 0) + offset; };
    const auto inside = [&](int64_t offset) {
      return interior || (position(offset) >= 0 && position(offset) < input_.back());
    };
    source.emplace_back();
    std::map<int64_t, Expr> loaded;
    const auto operand = [&](int64_t offset) {
      source.back() = position(offset);
      if (!loaded.contains(offset)) loaded[offset] = loadOperand(source, member, mask, inside(offset));
      return loaded[offset];
    };
    for (const auto& [offset, uses] : usesByOffset) {
      for (const auto& [i, step] : uses) {
        // A last, odd tap is paired with a zero weight, so what lies beside its input does not matter.
        const bool paired = dot_.depth == 2 && 2 * step + 1 < taps;
        if (inside(offset) == false && (!paired || inside(offset + dilation) == false)) continue;
        Expr x = operand(offset);
        if (paired) x = (x & 0xffff) | (operand(offset + dilation) << 16);
        code.assign(sums[i], dot_.multiplyAdd(code, code.read(sums[i]), x, weights[step]));
      }
    }
  }

  Kernel& kernel_;
  const DotProduct& dot_;
  const Window window_;
  const Shape input_;
  const int last_, lanes_;
  const int64_t groupSize_;
  Chunks runs_;
  Shares channels_;  ///< Counted in vectors.

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs line_;
  Expr firstVector_, endVector_;
  Buffer sums_;
};

class DepthwiseConv : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target& target) const override {
    const Shape& weight = node.inputs[1]->shape();
    if (!isStatic(weight)) return "the weight's shape is symbolic";
    const int64_t groupSize = weight[1].value();
    if (node.integer("groups") == 1 && groupSize > 1) return "the conv is not grouped";
    if (isIntegerProduct(node) && groupSize > 1) return "a group has several channels";
    if (weight[0] != node.integer("groups") * groupSize)
      return "a group has more or fewer outputs than inputs";
    if (groupSize % floatLanes(target) != 0 && floatLanes(target) % groupSize != 0)
      return "groups do not line up with vectors";
    if (Window::of(node).filter.back() > kLongestFilter) return "the filter is too long to unroll";
    return refuseUnlessSingle(node);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    // With a stride, neighbours share few inputs, and a long run only spreads its loads over more lines.
    const Window window = Window::of(node);
    const int64_t longest = window.strides.back() > 1 ? 4 : 8;
    return {{{"width",
              std::clamp<int64_t>(dotFor(node, target.cpu).registersOn(target.cpu) - 2 - window.filter.back(),
                                  4, longest)}}};
  }

  double seconds(const Node& node, const Config&, const Target& target) const override {
    // A multiplication with its share of the loads, and a store: measured on Zen 3.
    constexpr double kTapCycles = 0.7, kOutputCycles = 2;
    const TensorType& output = node.output()->type;
    const double vectors =
        typical(output.size() / output.shape[1] * ceilDiv(output.shape[1], floatLanes(target)));
    return vectors *
           (kTapCycles * Window::of(node).taps() * typical(node.inputs[1]->shape()[1]) + kOutputCycles) /
           kCyclesPerSecond;
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target&) const override {
    return varied(config, {{"width", {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14}}});
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    Val weight = g.wrap(node.inputs[1]);
    const DotProduct& dot = dotFor(node, target.cpu);
    if (isIntegerProduct(node)) {
      // The taps of a line stand in for the channels, which are what packing puts side by side.
      const int64_t line = Window::of(node).filter.back();
      weight =
          ops::reshape(ops::cast(weight, dot.right), {weight.dim(0), Window::of(node).taps() / line, line});
      weight = ops::transpose(weight, {0, 2, 1});
    }
    return ops::withPreparedWeight("packed_conv", node,
                                   ops::packConvWeight(weight, 1, floatLanes(target), dot.depth));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? outputLayout(node).order : Ints{};
  }
  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }
  void schedule(Kernel& kernel) const override { StencilSchedule(kernel).emit(); }
};

}  // namespace

std::unique_ptr<Implementation> depthwiseConv(std::string name, OpName op) {
  return std::make_unique<DepthwiseConv>(std::move(name), op);
}

}  // namespace kiln::cpu
