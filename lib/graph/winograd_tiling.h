// How a Winograd conv cuts its output into tiles.
#pragma once

#include "lib/graph/window.h"
#include "lib/graph/winograd.h"

namespace kiln {

/// One spatial axis. An axis with a tile of 1 is not transformed: its taps join the input channels in the
/// sum, so it may have any filter size, stride and dilation.
struct WinogradAxis {
  int64_t tile, filter, stride;

  bool isTransformed() const { return tile > 1; }
  /// Whether there are matrices for it.
  bool exists() const { return tile == 1 || hasWinogradMatrices(tile, filter, stride); }
  /// Also the number of neighbouring inputs that a tile reads.
  int64_t points() const { return isTransformed() ? (tile - 1) * stride + filter : 1; }
  int64_t taps() const { return isTransformed() ? 1 : filter; }
  const WinogradMatrices& matrices(DType dtype) const {
    return isFloat(dtype) ? winogradMatrices(tile, filter, stride) : integerWinogradMatrices(tile, filter);
  }
};

struct WinogradTiling {
  std::vector<WinogradAxis> axes;

  WinogradTiling(const Ints& tile, const Window& window);
  static WinogradTiling ofWeightTransform(const Node& node);

  /// By axis.
  Ints points() const;
  Ints taps() const;
  /// By how much the transforms magnify rounding error.
  double errorGrowth() const;
  /// The most that one of the transforms can magnify a value by.
  double largestGain(Matrix WinogradMatrices::* which, DType dtype) const;

  /// On bytes, the sums come out this many times too large, modulo 2^32.
  int64_t integerDivisor() const;
  /// Whether transformed bytes fit in 16 bits, and sums of up to `largestSum` in size can be recovered.
  bool isExactOnBytes(int64_t largestSum) const;
};

}  // namespace kiln
