#include "backends/cpu/schedules/winograd_box.h"

#include <cmath>
#include <numeric>

namespace kiln::cpu {
namespace {

// Starting a row of a box costs about as much as this many more places in it, for the prefetcher to catch up.
constexpr double kPlacesPerRowStart = 2;

}  // namespace

WinogradBox::WinogradBox(const WinogradShape& conv, int64_t mostTiles, bool rounds)
    : conv(conv), rounds(rounds), size(conv.grid.size(), 1) {
  const int axes = static_cast<int>(size.size());
  for (int axis = 0; axis < axes; ++axis) {
    grid.push_back(static_cast<int64_t>(typical(conv.grid[axis])));
    if (axis == 0 || !along(axis).isTransformed()) continue;
    if (outer != 0) inner.push_back(axis);
    if (outer == 0) outer = axis;
  }
  const auto placesPerTile = [&](int axis, int64_t tiles) {
    return (static_cast<double>(inputExtent(axis, tiles)) + (axis + 1 == axes ? kPlacesPerRowStart : 0)) /
           static_cast<double>(tiles);
  };
  // Grows, again and again, the axis that saves the most for the room that it takes, to the next size that
  // cuts it into fewer even pieces.
  for (;;) {
    int best = -1;
    int64_t bestSize = 0;
    double bestSaving = -1;
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (size[axis] == grid[axis]) continue;
      const int64_t larger = divideUp(grid[axis], divideUp(grid[axis], size[axis]) - 1);
      if (elementCount(size) / size[axis] * larger > mostTiles) continue;
      const double saving = std::log(placesPerTile(axis, size[axis]) / placesPerTile(axis, larger)) /
                            std::log(static_cast<double>(larger) / static_cast<double>(size[axis]));
      if (saving > bestSaving) std::tie(best, bestSize, bestSaving) = std::tuple(axis, larger, saving);
    }
    if (best < 0) return;
    size[best] = bestSize;
  }
}

bool WinogradBox::isFlat() const {
  for (int axis = 1; axis < std::ssize(size); ++axis) {
    if (axis != outer && (along(axis).filter > 1 || along(axis).stride > 1)) return false;
  }
  return !rounds;
}

// The bound counts every input of a tile, where a typical operand is the size of one.
Rounding WinogradBox::rounding(DType operand) const {
  return {operand, conv.depth, std::sqrt(static_cast<double>(conv.points) / static_cast<double>(slabs()))};
}

double WinogradBox::inputGain(const Exprs& point) const {
  double gain = 1;
  for (const int64_t axis : inner) {
    const std::vector<double>& row = along(axis).matrices(DType::F32).input[point[axis].value()];
    gain *= std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
  }
  return gain;
}

Shape WinogradBox::inputExtents(Exprs tiles) const {
  for (int axis = 0; axis < std::ssize(tiles); ++axis) tiles[axis] = inputExtent(axis, tiles[axis]);
  return tiles;
}

Shape WinogradBox::outputExtents(Exprs tiles) const {
  for (int axis = 0; axis < std::ssize(tiles); ++axis) tiles[axis] = outputExtent(axis, tiles[axis]);
  return tiles;
}

WinogradBox::Average WinogradBox::average() const {
  Average all;
  for (int axis = 0; axis < std::ssize(grid); ++axis) {
    const double count = divideUp(grid[axis], size[axis]), tiles = grid[axis] / count;
    all.boxes *= count;
    all.tiles *= tiles;
    all.inputPlaces *= inputExtent(axis, tiles);
    all.outputPlaces *= outputExtent(axis, tiles);
  }
  return all;
}

Expr panelGroups(int64_t panels, Expr tasks, Expr threads, bool staged) {
  tasks = max(tasks, 1);
  if (!staged) return clamp(threads / tasks, 1, panels);
  // A staged task repeats only the inner transforms, so it is worth cutting further for an even share.
  const Expr isEven = eq(tasks % threads, 0) || tasks >= 6 * threads;
  return select(isEven, 1, min(roundUp(ceilDiv(2 * threads, tasks), 2), panels));
}

}  // namespace kiln::cpu
