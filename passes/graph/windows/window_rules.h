// Where nnU-Net and MONAI put their windows, and how they weigh them.
#pragma once

#include "lib/graph/builder.h"
#include "passes/graph/windows/window_options.h"

namespace kiln {

/// The longest axis of a volume. It keeps the arithmetic below within 64 bits.
constexpr int64_t kLongestVolumeAxis = int64_t{1} << 24;

/// The windows along one axis. The first starts at 0, the last ends with the axis, and there are no gaps.
struct WindowPositions {
  Expr count;
  std::function<Expr(Expr index)> startOf;
};

/// `extent` is at least `window`.
WindowPositions placeWindows(Expr extent, int64_t window, const WindowOptions& options);

/// Symbols for the size of a volume that has windows of this size.
Shape volumeExtents(const Shape& window);

/// For each output, of the spatial size given: the F32 weight of each element, or nothing if all count alike.
std::vector<std::optional<Tensor>> blendingWeights(const Ints& window, const std::vector<Ints>& outputs,
                                                   const WindowOptions& options);

/// The index inside an axis whose element a padding other than Constant repeats at an I64 `position`.
Val paddedFrom(Val position, Expr extent, WindowOptions::Padding padding);

/// To the nearest whole number, and from a half to the even one, as Python rounds.
Expr roundedQuotient(Expr dividend, Expr divisor);

}  // namespace kiln
