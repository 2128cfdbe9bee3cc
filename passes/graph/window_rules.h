// Where nnU-Net and MONAI put their windows, and how they weigh them.
#pragma once

#include "lib/ir/expr.h"
#include "passes/graph/window_options.h"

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

/// The F32 weight of each element of a window, or nothing if all count alike.
std::optional<Tensor> blendingWeights(const Ints& window, const WindowOptions& options);

}  // namespace kiln
