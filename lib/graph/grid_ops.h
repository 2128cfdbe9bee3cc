// The core ops that work on the grid of an image or a volume.
#pragma once

#include "lib/graph/builder.h"

namespace kiln::ops {

/// "resample" {axis}: each position along the axis is a weighted sum of neighbouring elements of `x`,
///
///   result[i] = sum over t of weights[t, i] * x[first[i] + t]
///
/// `first` is I32 [size], and `weights` is [taps, size]. Beyond its ends, `x` repeats its edges.
Val resample(Val x, int64_t axis, Val first, Val weights);

/// "sample": `x`, which is [N, C, spatial...], interpolated linearly at one position for each spatial axis.
/// Positions count in elements, and have one shape, [N, 1, size...]. Outside `x` lie zeros.
Val sample(Val x, const Vals& positions);

/// The states of a cell in `flood`.
enum class Cell : uint8_t { Wall, Dry, Wet };

/// "flood" {axis}, of U8 cells. Along each line, water runs from both ends and from each wet cell, until it
/// meets a wall.
Val flood(Val cells, int64_t axis);

}  // namespace kiln::ops
