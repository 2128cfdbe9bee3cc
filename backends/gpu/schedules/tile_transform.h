// A stage that applies one small matrix along each axis of many tiles: Winograd's two transforms.
//
// An item is one tile of one channel, and neighbouring threads take neighbouring channels. A small tile is
// transformed in one thread's registers. A 3-D one would not fit, so each of its slices goes to a thread, and
// the axis across the slices is transformed after an exchange through shared memory.
#pragma once

#include "lib/graph/winograd.h"
#include "lib/kernel/kernel.h"
#include "lib/target/launch_cost.h"

namespace kiln::gpu {

/// A thread's instructions for one point of an item: its mask, its load and store, and its share of the sums.
constexpr double kTransformInstructions = 9;

struct TileTransform {
  /// One for each axis; [[1]] leaves it alone.
  std::vector<Matrix> matrices;
  Expr items;
  /// At a position within the item's tile, before and after the transform.
  std::function<Expr(LoopBuilder&, Expr item, const Exprs& position, Expr mask)> load;
  std::function<void(LoopBuilder&, Expr item, const Exprs& position, Expr value, Expr mask)> store;
  /// Comes after all of a thread's stores. The item's `members` threads lie `stride` apart.
  std::function<void(LoopBuilder&, Expr item, Expr thread, int64_t members, int64_t stride)> finish;
};

/// One item, by the calling thread alone.
void transformInRegisters(LoopBuilder& code, const TileTransform& transform, Expr item);

/// Whether tiles of these extents fit in registers and shared memory.
bool canTransformTiles(const Ints& points, const GpuSpec& gpu);
/// Without its traffic. `loadInstructions` are those of a prologue, for one element.
LaunchCost costOfTileTransform(const Ints& points, int64_t items, double loadInstructions);
void scheduleTileTransform(Kernel& kernel, const std::string& stage, const TileTransform& transform);

}  // namespace kiln::gpu
