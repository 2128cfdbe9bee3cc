#include "backends/cpu/schedules/winograd.h"

#include <bit>

#include "backends/cpu/schedules/moments.h"
#include "lib/graph/integer_ops.h"
#include "lib/kernel/winograd_transform.h"

namespace kiln::cpu {
namespace {

// multiple / divisor, where the multiple may have wrapped but the quotient has not.
Expr divideExactly(Expr multiple, uint32_t divisor) {
  const int twos = std::countr_zero(divisor);
  const uint32_t odd = divisor >> twos;
  uint32_t inverse = odd;
  while (odd * inverse != 1) inverse *= 2 - odd * inverse;  // Newton's step doubles the bits that are right.
  return (multiple * inverse) >> twos;
}

// A row of a slab runs along the last axis.
Shape rowsOf(const Shape& extents) { return {extents.begin(), extents.end() - 1}; }

class WinogradSchedule {
 public:
  WinogradSchedule(Kernel& kernel, const WinogradBox& box, std::unique_ptr<SlabConv> slabConv)
      : kernel_(kernel),
        ports_(kernel.ports),
        conv_(box.conv),
        box_(box),
        inputType_(box_.inputType(dotOf(kernel.node.choice.config))),
        outputType_(box_.outputType(dotOf(kernel.node.choice.config))),
        outer_(box_.along(box_.outer)),
        slabConv_(std::move(slabConv)),
        last_(conv_.window.rank()),
        lanes_(floatLanes(kernel.target)),
        inputChannels_(conv_.groups * conv_.inPerGroup),
        outputChannels_(conv_.groups * conv_.outPerGroup),
        panels_(divideUp(outputChannels_, slabConv_->columns())),
        boxRoom_(box_.slabs() * slabConv_->slabStride()) {
    for (int axis = 0; axis <= last_; ++axis)
      boxes_.push_back(kernel.parameter("boxes", ceilDiv(conv_.grid[axis], box_.size[axis])));
  }

  void emitFused() {
    const Shares panels = panelShares(product(boxes_), false);
    if (ports_.moments() != nullptr) moments_.emplace(kernel_, product({boxes_.begin() + 1, boxes_.end()}));
    kernel_.stage("winograd", product(boxes_) * panels.count, 1, [&](LoopBuilder& code, Expr task, Expr) {
      beginTask(code, task / panels.count, panels, task % panels.count);
      const Buffer inputs = code.allocate("slabs", inputType_, Scope::Shared, boxRoom_);
      const Buffer outputs = slabConv_->mayOverwriteInput()
                                 ? inputs
                                 : code.allocate("output_slabs", outputType_, Scope::Shared, boxRoom_);
      slabConv_->forEachPart(code, task_, [&] { convolveBox(inputs, outputs); });
    });
    if (moments_) moments_->finish();
  }

  void emitStaged() {
    const Expr boxes = product(boxes_);
    const Buffer inputs = kernel_.workspace("input_slabs", inputType_, boxes * boxRoom_);
    const Buffer outputs = kernel_.workspace("output_slabs", outputType_, boxes * boxRoom_);
    const auto begin = [&](LoopBuilder& code, Expr box, const Shares& panels, Expr share) {
      beginTask(code, box, panels, share);
      slabConv_->placeSlabs(task_, inputs, outputs, box * boxRoom_);
    };
    const auto stageOfRows = [&](const char* name, bool isInput) {
      const Shape rows =
          rowsOf(isInput ? box_.inputExtents(toShape(box_.size)) : box_.outputExtents(toShape(box_.size)));
      kernel_.stage(name, boxes * product(rows), 1, [&](LoopBuilder& code, Expr task, Expr) {
        begin(code, task / product(rows), {panels_, 1}, 0);
        const Shape extents = isInput ? box_.inputExtents(task_.tiles) : storedExtents();
        Exprs row = unflatten(task % product(rows), rows);
        Expr exists = true;
        for (int axis = 0; axis < last_; ++axis) {
          row[axis] = code.let("row", row[axis]);
          exists = exists && row[axis] < extents[axis];
        }
        code.when(exists, [&] { isInput ? transformInputRow(row) : transformOutputRow(row); });
      });
    };
    stageOfRows("transform_input", true);
    const Shares panels = panelShares(boxes * box_.slabs(), true);
    kernel_.stage("multiply", box_.slabs() * panels.count * boxes, 1,
                  [&](LoopBuilder& code, Expr task, Expr) {
                    const Exprs at = unflatten(task, {box_.slabs(), panels.count, boxes});
                    begin(code, at[2], panels, at[1]);
                    slabConv_->emit(code, task_, code.let("slab", at[0]));
                  });
    stageOfRows("transform_output", false);
  }

 private:
  void convolveBox(const Buffer& inputs, const Buffer& outputs) {
    slabConv_->placeSlabs(task_, inputs, outputs, 0);
    code_->loops("row", rowsOf(box_.inputExtents(task_.tiles)),
                 [&](const Exprs& row) { transformInputRow(row); });
    code_->loop("slab", box_.slabs(), [&](Expr slab) { slabConv_->emit(*code_, task_, slab); });
    code_->loops("row", rowsOf(storedExtents()), [&](const Exprs& row) { transformOutputRow(row); });
  }

  Shares panelShares(Expr tasks, bool staged) {
    return {panels_, kernel_.parameter("panel_groups", panelGroups(panels_, tasks, kernel_.threads, staged))};
  }

  void beginTask(LoopBuilder& code, Expr box, const Shares& panels, Expr share) {
    code_ = &code;
    task_ = {.firstPanel = code.let("first_panel", panels.begin(share)),
             .endPanel = code.let("end_panel", panels.end(share)),
             .firstLine = 0,
             .endLine = divideUp(inputChannels_ * bytesOf(inputType_), kLineBytes)};
    place_ = firstTile_ = unflatten(box, boxes_);
    for (int axis = 0; axis <= last_; ++axis) {
      const Shares shares{conv_.grid[axis], boxes_[axis]};
      const int64_t most = box_.size[axis];
      place_[axis] = code.let("box", place_[axis]);
      firstTile_[axis] = code.let("first_tile", shares.begin(place_[axis]));
      task_.tiles.push_back(
          shares.total % most == 0
              ? most
              : code.let("tiles", clamp(shares.end(place_[axis]) - firstTile_[axis], 1, most)));
    }
  }

  /// The box's first output along an axis.
  Expr cornerOf(int axis) const { return firstTile_[axis] * (axis == 0 ? 1 : box_.along(axis).tile); }

  /// The index of the input or output that is `step` along the outer axis from a place in a slab.
  Exprs inputAt(const Exprs& place, Expr step, Expr channel) const {
    Exprs index = {cornerOf(0) + place[0], channel};
    for (int axis = 1; axis <= last_; ++axis)
      index.push_back(conv_.window.source(axis - 1, cornerOf(axis), 0) +
                      (axis == box_.outer ? place[axis] * box_.step(axis) + step : place[axis]));
    return index;
  }
  Exprs outputAt(const Exprs& place, Expr step, Expr channel) const {
    Exprs position;
    for (int axis = 0; axis <= last_; ++axis)
      position.push_back(cornerOf(axis) +
                         (axis == box_.outer ? place[axis] * outer_.tile + step : place[axis]));
    return conv_.outputAt(0, position, channel);
  }
  /// What to prefetch: the row below. Steps along the outer axis often lie a multiple of 4 KB apart, so each
  /// looks a place further, and their lines do not crowd one set of the cache.
  Exprs aheadOf(Exprs place, int64_t step) const {
    place[last_ - 1] = place[last_ - 1] + 1;
    return withDim(place, last_, place[last_] + step);
  }

  /// Unlike the conv's windows, a tile at the far edge may reach past any padding.
  Expr isInside(const Exprs& index) const {
    Expr inside = true;
    for (int axis = 2; axis < last_ + 2; ++axis)
      inside = inside && index[axis] >= 0 && index[axis] < conv_.input[axis];
    return inside;
  }

  Expr loadSample(const Exprs& index, Expr inside, Expr mask) {
    const Expr x = ports_.load(*code_, 0, index, inside && mask);
    return isFloat(outputType_) ? x : select(inside, asOperand(x, ports_.load(*code_, 2, {}), inputType_), 0);
  }

  Expr gainOf(Expr channel, Expr mask) {
    return ports_.load(*code_, kGainsInput, withDim(Exprs(last_ + 2, 0), 1, channel), mask);
  }

  void transformInputRow(const Exprs& row) {
    code_->comment("transform the input along the outer axis");
    code_->loop("column", box_.inputExtents(task_.tiles).back(), [&](Expr column) {
      const Exprs place = joined(row, {column});
      code_->when(
          isInside(inputAt(place, 0, 0)) && isInside(inputAt(place, box_.slabs() - 1, 0)),
          [&] { transformInputPlace(place, false); }, [&] { transformInputPlace(place, true); });
    });
  }

  void transformInputPlace(const Exprs& place, bool nearEdge) {
    LoopBuilder& code = *code_;
    const int lanes = kernel_.target.cpu.vectorBytes / bytesOf(inputType_),
              perLine = kLineBytes / bytesOf(inputType_);
    code.loop("line", task_.firstLine, task_.endLine, [&](Expr line) {
      for (int64_t step = 0; step < box_.slabs() && last_ > 1; ++step)
        prefetchMoving(code, ports_.loadsBehind(0, inputAt(aheadOf(place, step), step, line * perLine)),
                       place.back(), Cache::L2);
      withStretch(code, line, inputChannels_, perLine / lanes, lanes, [&](const Stretch& channels) {
        for (size_t v = 0; v < channels.indices.size(); ++v) {
          Exprs samples;
          for (int64_t step = 0; step < box_.slabs(); ++step) {
            const Exprs index = inputAt(place, step, channels.indices[v]);
            samples.push_back(
                code.let("sample", loadSample(index, !nearEdge || isInside(index), channels.masks[v])));
          }
          const Exprs points = applyMatrix(outer_.matrices(outputType_).input, samples);
          const Expr gain = box_.rounds ? gainOf(channels.indices[v], channels.masks[v]) : 1;
          for (int64_t slab = 0; slab < box_.slabs(); ++slab)
            code.store(task_.inputs.buffer, task_.inputs.offsetOf(slab, place, channels.indices[v]),
                       points[slab] * gain);
        }
      });
    });
  }

  /// The part of the output slabs that lies within the output.
  Shape storedExtents() const {
    Shape extents = box_.outputExtents(task_.tiles);
    for (const int64_t axis : box_.inner) {
      if (conv_.positions[axis] % box_.along(axis).tile != 0)
        extents[axis] = min(extents[axis], conv_.positions[axis] - cornerOf(axis));
    }
    return extents;
  }

  void transformOutputRow(const Exprs& row) {
    LoopBuilder& code = *code_;
    code.comment("transform the output along the outer axis");
    const Expr begin = task_.firstPanel * slabConv_->columns(),
               end = min(task_.endPanel * slabConv_->columns(), outputChannels_);
    code.loop("column", storedExtents().back(), [&](Expr column) {
      const Exprs place = joined(row, {column});
      // A line of the cache at a time, where panels consist of whole ones.
      const int vectors = slabConv_->columns() % kFloatsPerLine == 0 ? divideUp(kFloatsPerLine, lanes_) : 1;
      const int stretch = vectors * lanes_;
      code.loop("line", begin / stretch, ceilDiv(end, stretch), [&](Expr line) {
        for (int64_t step = 0; step < outer_.tile && last_ > 1; ++step)
          prefetchMoving(code, ports_.accessesAfter(outputAt(aheadOf(place, step), step, line * stretch)),
                         column, Cache::L2);
        withStretch(code, line, outputChannels_, vectors, lanes_, [&](const Stretch& channels) {
          for (size_t v = 0; v < channels.indices.size(); ++v)
            transformOutputPlace(place, channels.indices[v], channels.masks[v]);
        });
      });
    });
    if (moments_) gatherMoments(row, begin, end);
  }

  void transformOutputPlace(const Exprs& place, Expr channel, Expr mask) {
    LoopBuilder& code = *code_;
    Exprs points;
    for (int64_t slab = 0; slab < box_.slabs(); ++slab)
      points.push_back(code.load(task_.outputs.buffer, task_.outputs.offsetOf(slab, place, channel)));
    const Exprs values = applyMatrix(outer_.matrices(outputType_).output, points);
    const Expr size = conv_.positions[box_.outer];
    for (int64_t step = 0; step < outer_.tile; ++step) {
      const Exprs index = outputAt(place, step, channel);
      const Expr value =
          isFloat(outputType_) ? values[step] : divideExactly(values[step], conv_.tiling.integerDivisor());
      code.when(step == 0 || size % outer_.tile == 0 ? Expr(true) : index[box_.outer + 1] < size,
                [&] { ports_.store(code, index, value, mask); });
    }
  }

  // The box's share of one sample is a part, and what a row has just stored is a piece of it.
  void gatherMoments(const Exprs& row, Expr firstChannel, Expr endChannel) {
    const int outer = box_.outer;
    const Expr left = conv_.positions[outer] - outputAt(joined(row, {0}), 0, 0)[outer + 1];
    const Expr steps = outer_.tile * (outer == last_ ? task_.tiles[outer] : 1);
    const Expr columns = outer == last_ ? 1 : storedExtents().back();
    Expr isFirst = true;
    for (int axis = 1; axis < last_; ++axis) isFirst = isFirst && eq(row[axis], 0);
    const auto indexAt = [&](const Exprs& at, Expr channel) {
      return outputAt(joined(row, {at[1]}), at[0], channel);
    };
    moments_->add(*code_, cornerOf(0) + row[0],
                  flatten({place_.begin() + 1, place_.end()}, {boxes_.begin() + 1, boxes_.end()}), isFirst,
                  {{min(steps, left), columns}, indexAt}, firstChannel, endChannel);
  }

  Kernel& kernel_;
  Ports& ports_;
  const WinogradShape& conv_;
  const WinogradBox& box_;
  const DType inputType_, outputType_;
  const WinogradAxis& outer_;
  const std::unique_ptr<SlabConv> slabConv_;
  const int last_;  ///< The last axis, numbered as the box's are.
  const int lanes_;
  const int64_t inputChannels_, outputChannels_, panels_;
  const Expr boxRoom_;  ///< For the slabs of one kind.
  Shape boxes_;         ///< Along each axis.
  std::optional<MomentGatherer> moments_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs place_, firstTile_;
  SlabTask task_;
};

}  // namespace

void NestedWinograd::schedule(Kernel& kernel) const {
  const WinogradShape conv(kernel.node, kernel.node.choice.config);
  const WinogradBox box = boxOf(conv, kernel.node.choice.config);
  WinogradSchedule schedule(kernel, box, slabConv(kernel, box));
  isStaged(kernel.node.choice.config) ? schedule.emitStaged() : schedule.emitFused();
}

}  // namespace kiln::cpu
