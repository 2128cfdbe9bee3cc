// The middle of the CPU's Winograd conv: one slab, convolved over the inner axes. See winograd.h.
#pragma once

#include "backends/cpu/schedules/winograd_box.h"

namespace kiln::cpu {

/// Where the input or the output slabs of a box lie.
struct Slabs {
  Buffer buffer;
  Expr start, stride;
  Shape layout;  ///< Of one slab: its places along each axis, and then the room for a place's channels.

  Expr offsetOf(Expr slab, const Exprs& place, Expr channel) const {
    return start + slab * stride + flatten(joined(place, {channel}), layout);
  }
};

/// What one task works on.
struct SlabTask {
  Exprs tiles;  ///< Of its box, along each axis.
  Expr firstPanel, endPanel;
  Slabs inputs, outputs;
};

class SlabConv {
 public:
  SlabConv(Kernel& kernel, const WinogradBox& box, TileShape tile);

  /// The elements from one slab to the next, of either kind.
  Expr slabStride() const;
  /// Whether an output slab may take the place of its input slab, which is then still in cache.
  bool mayOverwriteInput() const;
  /// Lays out the task's slabs, from `start` on in these buffers.
  void placeSlabs(SlabTask& task, Buffer inputs, Buffer outputs, Expr start) const;

  void emit(LoopBuilder& code, const SlabTask& task, Expr slab);

 private:
  /// A matrix for each inner point, with a row for each tile.
  struct Matrices {
    Buffer buffer;
    Expr start, rowStride, pointStride;

    Expr offsetOf(Expr point, Expr row) const { return start + point * pointStride + row * rowStride; }
  };

  Shape innerPoints() const;
  bool sumsReplaceOperands() const { return panels_ == 1 && dot_.left == DType::F32; }
  Expr roomFor(Expr rowStride) const;
  bool leavesL2(const Matrices& matrices) const;

  void transformTile(Matrix WinogradMatrices::* which, const std::function<Expr(const Exprs&)>& read,
                     const std::function<void(const Exprs&, Expr)>& write);
  Expr loadInput(const Exprs& tile, const Exprs& tap, const Exprs& point, Expr channel);
  Expr findStep(const Exprs& tile, const Shape& taps);
  void transformInputTile(const Exprs& tile);
  std::vector<Lookahead> lookaheads(Expr panel, Expr point, Expr rowTile, Expr row);
  void multiply(Expr panel, Expr point, Expr firstColumn);
  void transformOutputTile(Expr panel, const Exprs& tile);

  Kernel& kernel_;
  const WinogradBox& box_;
  const WinogradShape& conv_;
  const TileShape tile_;
  const DotProduct& dot_;
  const DType outputType_;
  const int64_t points_, panels_;
  const int inputLanes_, operandsPerLine_;
  Expr operandStride_, sumStride_;
  Shape inputLayout_, outputLayout_;

  // The slab being emitted.
  LoopBuilder* code_ = nullptr;
  const SlabTask* task_ = nullptr;
  Expr slab_;
  Matrices operands_, sums_;
  Buffer steps_;  ///< By tile, if floats are rounded.
};

}  // namespace kiln::cpu
