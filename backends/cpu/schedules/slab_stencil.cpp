// A slab of a depthwise Winograd conv: a stencil over the other axes, with no padding left to mind.
#include <map>

#include "backends/cpu/schedules/winograd_slab.h"

namespace kiln::cpu {
namespace {

class SlabStencil : public SlabConv {
 public:
  SlabStencil(Kernel& kernel, const WinogradBox& box)
      : kernel_(kernel),
        box_(box),
        taps_(toShape(box.conv.tiling.taps())),
        last_(box.conv.window.rank()),
        lanes_(floatLanes(kernel.target)),
        inputLayout_(joined(box.inputExtents(toShape(box.size)), {kFloatsPerLine})),
        outputLayout_(joined(box.outputExtents(toShape(box.size)), {kFloatsPerLine})),
        width_(Chunks::evenly(box.size[last_], kernel.knob("width")).size.value()) {}

  int columns() const override { return kFloatsPerLine; }
  // A short last run reads as far as a whole one.
  Expr slabStride() const override {
    return oddLines(product(inputLayout_) + width_ * box_.step(last_) * kFloatsPerLine);
  }
  // Each result lands at or before the first input that it read.
  bool mayOverwriteInput() const override { return true; }

  void placeSlabs(SlabTask& task, Buffer inputs, Buffer outputs, Expr start) const override {
    start = start - task.firstPanel * columns();
    task.inputs = {std::move(inputs), start, slabStride(), inputLayout_};
    task.outputs = {std::move(outputs), start, slabStride(), outputLayout_};
  }

  // A panel needs only its own channels of the input.
  void forEachPart(LoopBuilder& code, SlabTask& task, const std::function<void()>& body) const override {
    code.loop("panel", task.firstPanel, task.endPanel, [&](Expr panel) {
      task.firstPanel = task.firstLine = panel;
      task.endPanel = task.endLine = panel + 1;
      body();
    });
  }

  // Only the last panel may be short. Half a vector takes half the time on some cores.
  void emit(LoopBuilder& code, const SlabTask& task, Expr slab) override {
    const int64_t channels = box_.conv.groups, rest = channels % columns();
    const auto emitPanel = [&](int64_t count) {
      const int lanes = lanes_ >= 8 && 2 * count <= lanes_ ? lanes_ / 2 : lanes_;
      const Shape runs = withDim(task.tiles, last_, ceilDiv(task.tiles[last_], width_));
      code.loops("run", joined(runs, {divideUp(count, lanes)}), [&](Exprs place) {
        const Expr column = place.back() * lanes + laneIndex(lanes);
        place.pop_back();
        emitRun(code, task, slab, withDim(place, last_, place[last_] * width_), column);
      });
    };
    code.comment("sum the taps along the other axes");
    code.when(
        rest > 0 && eq(task.firstPanel, channels / columns()), [&] { emitPanel(rest); },
        [&] { emitPanel(columns()); });
  }

 private:
  void emitRun(LoopBuilder& code, const SlabTask& task, Expr slab, const Exprs& first, Expr column) {
    const Expr channel = task.firstPanel * columns() + column;
    std::vector<Register> sums;
    for (int64_t i = 0; i < width_; ++i)
      sums.push_back(code.declare("sum", constant(DType::F32, 0), column->lanes));
    code.loops("tap", withDim(taps_, last_ - 1, 1), [&](const Exprs& line) {
      // By input, so that each is loaded once for all the outputs that it feeds.
      std::map<int64_t, std::vector<std::pair<int64_t, Expr>>> uses;
      for (int64_t tap = 0; tap < taps_.back().value(); ++tap) {
        const Expr weight = kernel_.ports.load(
            code, 1, {task.firstPanel, slab, flatten(withDim(line, last_ - 1, tap), taps_), column});
        for (int64_t i = 0; i < width_; ++i) uses[sourceOf(last_, i, tap).value()].emplace_back(i, weight);
      }
      Exprs source = first;
      for (int axis = 1; axis <= last_; ++axis) source[axis] = sourceOf(axis, first[axis], line[axis - 1]);
      for (const auto& [offset, terms] : uses) {
        const Expr x =
            code.load(task.inputs.buffer,
                      task.inputs.offsetOf(slab, withDim(source, last_, source[last_] + offset), channel));
        for (const auto& [i, weight] : terms) code.assign(sums[i], fma(x, weight, code.read(sums[i])));
      }
    });
    for (int64_t i = 0; i < width_; ++i) {
      const Exprs place = withDim(first, last_, first[last_] + i);
      code.when(box_.size[last_] % width_ == 0 || place[last_] < box_.size[last_], [&] {
        code.store(task.outputs.buffer, task.outputs.offsetOf(slab, place, channel), code.read(sums[i]));
      });
    }
  }

  Expr sourceOf(int axis, Expr output, Expr tap) const {
    return axis == box_.outer ? output
                              : output * box_.step(axis) + tap * box_.conv.window.dilations[axis - 1];
  }

  Kernel& kernel_;
  const WinogradBox& box_;
  const Shape taps_;
  const int last_, lanes_;
  const Shape inputLayout_, outputLayout_;
  const int64_t width_;  ///< Of a run of outputs, which stays in registers.
};

}  // namespace

std::unique_ptr<SlabConv> slabStencil(Kernel& kernel, const WinogradBox& box) {
  return std::make_unique<SlabStencil>(kernel, box);
}

}  // namespace kiln::cpu
