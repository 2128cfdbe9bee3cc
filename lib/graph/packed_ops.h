// The ops that alter-op-layout makes: contractions whose weights come ready for their schedule.
//
// Preparing a weight is a graph op like any other, so constant folding does it at compile time, and where the
// weight is an input it runs with the model. Output channels are cut into panels, the last padded with zeros.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/window.h"
#include "lib/graph/winograd.h"

namespace kiln {

/// How a Winograd conv cuts one spatial axis. An axis with a tile of 1 is not transformed: its taps join the
/// input channels in the sum, so it may have any kernel size, stride and dilation.
struct WinogradAxis {
  int64_t tile, kernel;

  bool isTransformed() const { return tile > 1; }
  int64_t points() const { return isTransformed() ? tile + kernel - 1 : 1; }
  int64_t taps() const { return isTransformed() ? 1 : kernel; }
  const WinogradMatrices& matrices(DType dtype) const {
    return isFloat(dtype) ? winogradMatrices(tile, kernel) : integerWinogradMatrices(tile, kernel);
  }
};

struct WinogradTiling {
  std::vector<WinogradAxis> axes;

  WinogradTiling(const Ints& tile, const Ints& kernel);
  /// By axis.
  Ints points() const;
  Ints taps() const;
  /// The estimated relative error of one layer whose sums have `depth` terms and round to `unitRoundoff`.
  double error(int64_t depth, double unitRoundoff) const;

  /// On bytes, the sums come out this many times too large, modulo 2^32.
  int64_t integerDivisor() const;
  /// Whether transformed bytes fit in 16 bits, and sums of up to `largestSum` in size can be recovered.
  bool isExactOnBytes(int64_t largestSum) const;
};

/// The tiles that `window` allows, with at least one axis transformed.
std::vector<Ints> winogradTiles(const Window& window);

namespace ops {

// An instruction that multiplies `depth` channels at once finds them side by side, padded with zeros.

/// A conv's weight [O, C, kernel...] as [groups, panels, taps * C / depth, panel * depth].
Val packConvWeight(Val weight, int64_t groups, int64_t panel, int64_t depth = 1);
/// Matrices [batch..., K, N] as [batch..., panels, K / depth, panel * depth]. A batch of one is left out.
Val packMatrix(Val matrix, int64_t panel, int64_t depth = 1);
/// "winograd_weight_transform" {tile, panel}: [O, C, kernel...] to [panels, points, taps * C, panel].
Val winogradWeightTransform(Val weight, Ints tile, int64_t panel);

/// [..., K, panel] as [..., K / depth, panel * depth].
Val interleaveRows(Val panels, int64_t depth);

/// `node` as the op "packed_conv", "packed_matmul" or "winograd_conv", reading `weight` for its own. It keeps
/// its attributes and its choice, and gains `extra` and its output's "shape". An `input` replaces its first.
/// An integer product keeps its zero point as well.
Val withPreparedWeight(std::string_view op, const Node& node, Val weight, Attrs extra = {}, Val input = {});

}  // namespace ops
}  // namespace kiln
