// The piece of a Winograd conv that one task takes, and what it holds in cache. See winograd.h.
#pragma once

#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/rounding.h"
#include "lib/kernel/winograd_policy.h"

namespace kiln::cpu {

/// Axes are numbered as in WinogradShape::grid: the batch, and then the spatial ones.
struct WinogradBox {
  /// The box of at most `mostTiles` that reads the fewest inputs twice.
  WinogradBox(const WinogradShape& conv, int64_t mostTiles, bool rounds);

  const WinogradAxis& along(int axis) const { return conv.tiling.axes[axis - 1]; }
  int64_t slabs() const { return along(outer).points(); }
  /// In the input, from one tile to the next.
  int64_t step(int axis) const { return along(axis).tile * along(axis).stride; }
  /// Whether the places of a slab are its tiles, so that it needs no transform and no copy to be multiplied.
  bool isFlat() const;

  /// What the transforms compute in, before the product and after it.
  DType inputType(const DotProduct& dot) const { return rounds ? DType::F32 : dot.left; }
  DType outputType(const DotProduct& dot) const { return rounds ? DType::F32 : dot.sum; }
  /// The operands of one tile in one slab share a step. No operand is longer than the tile's inputs together,
  /// once it is divided by its point's gain, which is given by the point's place along each axis.
  Rounding rounding(DType operand) const;
  double inputGain(const Exprs& point) const;

  /// A slab's extent along an axis on which the box has `tiles`. Along the outer axis, a tile is one place.
  template <typename Number>
  Number inputExtent(int axis, Number tiles) const {
    if (axis == 0 || axis == outer) return tiles;
    const int64_t reach = (along(axis).filter - 1) * conv.window.dilations[axis - 1] + 1;
    return (tiles * along(axis).tile - 1) * along(axis).stride + reach;
  }
  template <typename Number>
  Number outputExtent(int axis, Number tiles) const {
    return axis == 0 || axis == outer ? tiles : tiles * along(axis).tile;
  }
  Shape inputExtents(Exprs tiles) const;
  Shape outputExtents(Exprs tiles) const;

  /// For estimates: how many boxes there are, and the tiles and the places in a slab of an average one.
  struct Average {
    double boxes = 1, tiles = 1, inputPlaces = 1, outputPlaces = 1;
  };
  Average average() const;

  const WinogradShape& conv;
  const bool rounds;  ///< Whether floats are rounded after the transforms: see rounding.h.
  int outer = 0;      ///< The first axis that is transformed.
  Ints inner;         ///< The others.
  Ints grid;          ///< At typical sizes.
  Ints size;          ///< The most tiles along each axis.
};

/// Into how many groups the panels are cut, each a task of its own that repeats the input's transforms.
Expr panelGroups(int64_t panels, Expr tasks, Expr threads, bool staged);

}  // namespace kiln::cpu
