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
  Expr firstLine, endLine;  ///< The lines of the cache, within a place of the input, that those panels read.
  Slabs inputs, outputs;
};

class SlabConv {
 public:
  virtual ~SlabConv() = default;

  /// The output channels in a panel of the weights.
  virtual int columns() const = 0;
  /// The elements from one slab to the next, of either kind.
  virtual Expr slabStride() const = 0;
  /// Whether an output slab may take the place of its input slab, which is then still in cache.
  virtual bool mayOverwriteInput() const = 0;
  /// Lays out the task's slabs, from `start` on in these buffers.
  virtual void placeSlabs(SlabTask& task, Buffer inputs, Buffer outputs, Expr start) const = 0;

  /// Narrows the task to each part of it that should be in flight by itself.
  virtual void forEachPart(LoopBuilder&, SlabTask&, const std::function<void()>& body) const { body(); }
  virtual void emit(LoopBuilder& code, const SlabTask& task, Expr slab) = 0;
};

/// For a conv with no groups: tiles are transformed, multiplied at each point, and transformed back.
std::unique_ptr<SlabConv> slabProduct(Kernel& kernel, const WinogradBox& box, TileShape tile);
/// For a depthwise conv, which transforms only the outer axis. A panel is a line of the cache.
std::unique_ptr<SlabConv> slabStencil(Kernel& kernel, const WinogradBox& box);

}  // namespace kiln::cpu
