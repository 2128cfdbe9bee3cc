#include "backends/cpu/schedules/stencil.h"

#include <bit>
#include <map>

#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

// So that the last task leaves a thread idle for at most a quarter of the time.
constexpr int64_t kTasksPerThread = 3;

class StencilSchedule {
 public:
  explicit StencilSchedule(Kernel& kernel)
      : kernel_(kernel),
        dot_(stencilDot(kernel.node, kernel.target.cpu)),
        window_(Window::of(kernel.node)),
        input_(kernel.node.inputs[0]->shape()),
        last_(window_.rank() - 1),
        lanes_(floatLanes(kernel.target)),
        channelCount_(kernel.node.output()->shape()[1].value()),
        groupSize_(input_[1].value() / kernel.node.integer("groups")),
        groupOutputs_(channelCount_ / kernel.node.integer("groups")),
        isTransposed_(isTransposed(kernel.node)) {
    // Every run starts in the same phase.
    const int64_t phases = isTransposed_ ? window_.strides[last_] : 1;
    const int64_t width = roundUp(kernel.knob("width"), phases).value();
    runs_ = Chunks::evenly(window_.size[last_], width, phases);
    if (!runs_.size.isConst()) runs_.size = width;
  }

  void emit() {
    Shape lines = window_.size;
    lines.pop_back();
    lines.insert(lines.begin(), input_[0]);
    // A small image has too few lines for many threads, which then share out the channels too.
    const Expr vectors = divideUp(channelCount_, lanes_);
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
  /// The input that a tap of an output meets along an axis. Unless the conv is transposed, it exists.
  Place sourceOf(int axis, Expr output, Expr tap) const {
    if (!isTransposed_) return {{window_.source(axis, output, tap)}};
    const Expr spread = output - window_.source(axis, 0, tap);
    return {{spread / window_.strides[axis]}, eq(spread % window_.strides[axis], 0)};
  }

  Expr isInterior(Expr run) const {
    const Expr end = runs_.begin(run + 1);
    const int64_t lastTap = window_.filter[last_] - 1;
    return sourceOf(last_, runs_.begin(run), isTransposed_ ? lastTap : 0).index[0] >= 0 &&
           end <= runs_.total &&
           sourceOf(last_, end - 1, isTransposed_ ? 0 : lastTap).index[0] < input_.back();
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

  // The last channels take half a vector if that holds them. It straddles fewer lines of the cache, and some
  // cores multiply it twice as fast.
  void forEachVector(const VectorBody& body) {
    const int64_t rest = channelCount_ % lanes_;
    const bool halves =
        isFloat(dot_.sum) && groupSize_ * groupOutputs_ == 1 && lanes_ >= 8 && 2 * rest <= lanes_;
    code_->loop("vector", firstVector_, endVector_, [&](Expr vector) {
      withStretch(*code_, vector, channelCount_, 1, lanes_, [&](const Stretch& stretch) {
        if (stretch.masks[0] == true || !halves) return body(stretch.indices[0], stretch.masks[0]);
        const Expr lane = laneIndex(lanes_ / 2);
        body(channelCount_ - rest + lane, lane < rest);
      });
    });
  }

  // Of a transposed conv's taps, only those in the phase of the task's line meet any input.
  void forEachLineOfTaps(const std::function<void(const Exprs&)>& body) {
    Exprs firsts, steps, counts;
    for (int axis = 0; axis < last_; ++axis) {
      steps.emplace_back(isTransposed_ && window_.dilations[axis] == 1 ? window_.strides[axis] : 1);
      firsts.push_back((line_[axis + 1] + window_.pads[axis]) % steps[axis]);
      counts.push_back(ceilDiv(window_.filter[axis] - firsts[axis], steps[axis]));
    }
    code_->loops("tap", counts, [&](Exprs tap) {
      for (int axis = 0; axis < last_; ++axis) tap[axis] = firsts[axis] + tap[axis] * steps[axis];
      body(tap);
    });
  }

  void emitRun(Expr run, bool interior) {
    LoopBuilder& code = *code_;
    const Expr length = interior ? runs_.size : runs_.length(run);
    forEachVector([&](Expr channel, Expr mask) {
      const int lanes = channel->lanes;
      std::vector<Register> sums;
      for (int64_t i = 0; i < length.asInt().value_or(runs_.size.value()); ++i)
        sums.push_back(code.declare("sum", constant(dot_.sum, 0), lanes));
      forEachLineOfTaps([&](const Exprs& tap) {
        Exprs source = {line_[0], channel};
        Expr inside = true;
        for (int axis = 0; axis < last_; ++axis) {
          const Place met = sourceOf(axis, line_[axis + 1], tap[axis]);
          source.push_back(met.index[0]);
          inside = inside && met.exists && source.back() >= 0 && source.back() < input_[axis + 2];
        }
        code.when(inside, [&] {
          const auto add = [&](Expr member) {
            addLineOfTaps(sums, source, tap, member, runs_.begin(run), mask, interior);
          };
          if (groupOutputs_ >= lanes_) return code.loop("member", groupSize_, add);
          for (int64_t member = 0; member < groupSize_; ++member) add(member);
        });
      });
      for (size_t i = 0; i < sums.size(); ++i)
        code.store(sums_, i * lanes_ + laneIndex(lanes), code.read(sums[i]));
      code.loop(
          "output", length,
          [&](Expr i) {
            Exprs index = line_;
            index.insert(index.begin() + 1, channel);
            index.push_back(runs_.begin(run) + i);
            kernel_.ports.store(code, index, code.load(sums_, i * lanes_ + laneIndex(lanes)), mask);
          },
          static_cast<int>(length.asInt().value_or(1)));
    });
  }

  // In each lane, the input channel numbered `member` in that lane's group.
  Expr loadMember(Exprs source, Expr member, Expr mask, Expr inside) {
    if (groupSize_ * groupOutputs_ == 1) return kernel_.ports.load(*code_, 0, source, mask && inside);
    const Expr first = extract(source[1], 0) / groupOutputs_ * groupSize_;
    if (groupOutputs_ >= lanes_)
      return kernel_.ports.load(*code_, 0, withDim(source, 1, first + member), inside);
    const int64_t channels = lanes_ / groupOutputs_ * groupSize_;
    const Expr lane = laneIndex(static_cast<int>(std::bit_ceil<uint64_t>(channels)));
    const Expr exists = lane < (mask == true ? Expr(channels) : input_[1] % channels);
    const Expr x = kernel_.ports.load(*code_, 0, withDim(source, 1, first + lane), exists && inside);
    Exprs chosen;
    for (int output = 0; output < lanes_; ++output)
      chosen.push_back(extract(x, output / groupOutputs_ * groupSize_ + member.value()));
    return pack(chosen);
  }

  // The input at `source` as the instruction takes it, and zero outside.
  Expr loadOperand(const Exprs& source, Expr member, Expr mask, Expr inside) {
    if (isFloat(dot_.sum)) return loadMember(source, member, mask, inside);
    const DType wide = dot_.depth == 1 ? dot_.left : DType::I32;
    if (inside == false) return constant(wide, 0);
    const Expr zero = cast(wide, kernel_.ports.load(*code_, 2, {}));
    return select(inside, cast(wide, loadMember(source, member, mask, inside)) - zero, 0);
  }

  // A transposed conv's weight is not packed: its channels lie side by side as the input's do.
  Expr loadWeight(Expr channel, const Exprs& line, int64_t step, Expr member, Expr mask) {
    if (isTransposed_) return kernel_.ports.load(*code_, 1, joined(joined({channel, 0}, line), {step}), mask);
    const Shape steps = withDim(toShape(window_.filter), last_, divideUp(window_.filter[last_], dot_.depth));
    return kernel_.ports.load(
        *code_, 1,
        {0, extract(channel / lanes_, 0), flatten(joined(line, {step}), steps) * groupSize_ + member,
         laneIndex(channel->lanes * dot_.depth)});
  }

  void addLineOfTaps(const std::vector<Register>& sums, Exprs source, const Exprs& line, Expr member,
                     Expr first, Expr mask, bool interior) {
    LoopBuilder& code = *code_;
    const int64_t taps = window_.filter[last_];
    const int64_t dilation = window_.dilations[last_];
    const Expr origin = sourceOf(last_, 0, 0).index[0];
    std::map<int64_t, std::vector<std::pair<size_t, int64_t>>> usesByOffset;
    Exprs weights;
    for (int64_t step = 0; step < divideUp(taps, dot_.depth); ++step) {
      weights.push_back(loadWeight(source[1], line, step, member, mask));
      for (size_t i = 0; i < sums.size(); ++i) {
        const Place met = sourceOf(last_, i, step * dot_.depth);
        if (met.exists == true) usesByOffset[(met.index[0] - origin).value()].emplace_back(i, step);
      }
    }

    const auto position = [&](int64_t offset) { return sourceOf(last_, first, 0).index[0] + offset; };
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
  const int64_t channelCount_;  ///< Of the output.
  const int64_t groupSize_, groupOutputs_;
  const bool isTransposed_;
  Chunks runs_;
  Shares channels_;  ///< Counted in vectors.

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs line_;
  Expr firstVector_, endVector_;
  Buffer sums_;
};

}  // namespace

void scheduleStencil(Kernel& kernel) { StencilSchedule(kernel).emit(); }

}  // namespace kiln::cpu
