// What ONNX's attention ops and ONNX Runtime's share. Heads are laid out as [batch, heads, time, size].
#pragma once

#include "lib/onnx/ops/idioms.h"

namespace kiln::frontend {

/// From and to [batch, time, heads * size].
Val splitHeads(Val x, Expr heads);
Val mergeHeads(Val x);
/// Lets several query heads share each head of `x`.
Val repeatHeads(Val x, Expr heads);

/// Times `scale` or, with none, over the root of the size of the query's heads.
Val scaledScores(Val products, Val query, std::optional<double> scale);
/// Squeezes scores into ±cap, if that is positive.
Val softCapped(Val scores, double cap);

/// Turns pairs of each head's first elements by the angles whose cosines and sines are [batch, time, pairs].
/// A pair is two neighbours if `interleaved`, and otherwise one element from each half.
Val rotateHeads(Val x, Val cosines, Val sines, bool interleaved);

}  // namespace kiln::frontend
