// Winograd convolution of any rank, nested so that little of it is in flight at once.
//
// The output is cut into tiles, and a task takes a box of them. It transforms the box's input along the outer
// axis alone, which gives one slab for each Winograd point of that axis. Each slab is then a conv of its own
// over the inner axes: tiles are transformed in registers, multiplied at each point, and transformed back
// into the slab. Last, the slabs are combined along the outer axis.
//
//   input ─outer─▶ slabs ─inner─▶ operands ─× weights─▶ sums ─inner─▶ slabs ─outer─▶ output
//                         └──────────── for one slab at a time ────────────┘
//
// So only the first and the last step touch the tensors, row by row, and only they know of padding, the
// prologue and the epilogue. Neighbouring tiles share that work, and a 3-D tile's operands take a sixth of
// the room.
//
// A depthwise conv has no sum over channels to pay for inner transforms. Its slabs are plain stencils, which
// gain where the filter is long: F(4, 7) takes 10 multiplications for 28.
//
// On bytes it is exact. The matrices hold whole numbers, transformed operands have 16 bits, and the sums wrap
// modulo 2^32, which does no harm to a result that is known to fit.
//
// Where floats may be rounded, only the operands and the weights have 16 bits. The transforms stay in F32.
//
// Knobs:
//   tile0, tile1...  the outputs in a tile along each spatial axis; 1 leaves the axis untransformed
//   rows, vectors    the register tile, whose rows are Winograd tiles
//   width            in their place for a depthwise conv, the outputs of a line that stay in registers
//   block_tiles      register tiles or such runs in a box, at most
//   dot              unless it is f32's, the instruction: see dot_product.h
//   staged           1 makes each slab a task, so that a thread reads only its part of the weights: for
//                    layers with few tiles and many channels
#pragma once

#include "backends/cpu/schedules/winograd_slab.h"

namespace kiln::cpu {

inline bool isStaged(const Config& config) { return config.contains("staged") && config.at("staged") != 0; }

class NestedWinograd : public WinogradImplementation {
 public:
  using WinogradImplementation::WinogradImplementation;

  Prologue prologue(const Node&, int input) const final {
    return input == 0 ? Prologue::Movement : Prologue::Views;
  }
  bool needsWorkspace(const Node& node) const final { return isStaged(node.choice.config); }
  bool gathersMoments(const Node& node) const final { return !needsWorkspace(node); }
  void schedule(Kernel& kernel) const final;

 private:
  virtual WinogradBox boxOf(const WinogradShape& conv, const Config& config) const = 0;
  virtual std::unique_ptr<SlabConv> slabConv(Kernel& kernel, const WinogradBox& box) const = 0;
  bool knobsSuitAnyTile() const final { return true; }
};

}  // namespace kiln::cpu
