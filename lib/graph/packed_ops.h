// The ops that alter-op-layout makes: contractions whose weights come ready for their schedule.
//
// Preparing a weight is a graph op like any other, so constant folding does it at compile time, and where the
// weight is an input it runs with the model. Output channels are cut into panels, the last padded with zeros.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/winograd_tiling.h"

namespace kiln::ops {

// An instruction that multiplies `depth` channels at once finds them side by side, padded with zeros.

/// A conv's weight [O, C, filter...] as [groups, panels, taps * C / depth, panel * depth].
Val packConvWeight(Val weight, int64_t groups, int64_t panel, int64_t depth = 1);
/// Matrices [batch..., K, N] as [batch..., panels, K / depth, panel * depth]. A batch of one is left out.
Val packMatrix(Val matrix, int64_t panel, int64_t depth = 1);
/// "winograd_weight_transform" {tile, strides, panel}: [O, C, filter...] to [panels, points, taps * C,
/// panel]. It may also have "sums", the type to compute in.
Val winogradWeightTransform(Val weight, Ints tile, Ints strides, int64_t panel);

/// [..., K, panel] as [..., K / depth, panel * depth].
Val interleaveRows(Val panels, int64_t depth);

/// `node` as the op "packed_conv", "packed_matmul" or "winograd_conv", reading `weight` for its own. It keeps
/// its attributes and its choice, and gains `extra` and its output's "shape". An `input` replaces its first.
/// An integer product keeps its zero point as well, and has "channels" if `packInputChannels` made its input.
Val withPreparedWeight(OpName op, const Node& node, Val weight, Attrs extra = {}, Val input = {});

}  // namespace kiln::ops
