// Convs that compute several neighbouring outputs, their phases, as extra channels. Their weights
// are filled out with zeros.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/window.h"

namespace kiln {

/// [N, groups * phases... * O, q...] as [N, groups * O, q * phases...], of which `size` is kept from `crop`
/// on.
Val interleavePhases(Val phases, const Ints& strides, int64_t groups, const Exprs& crop, const Shape& size);

struct Phases {
  Value* value;
  Ints strides;
};
/// What `interleavePhases` made this tensor from, if it did so with one group and no crop.
std::optional<Phases> phasesBehind(const Value* interleaved);

/// ops::convTranspose as such a conv. No axis may have both a stride and a dilation.
Val convTransposeByPhases(Val x, Val weight, const Window& window, int64_t groups);

/// Notes on `conv` which of its taps are real, given the `rewrite` that made its weight from one of `shape`.
/// There may be 1 channel in that if `rewrite` treats them alike. `earlier` says which taps were real before.
void noteZeroTaps(Val conv, const std::function<Val(Val)>& rewrite, const Shape& shape,
                  const std::optional<Tensor>& earlier = {});

}  // namespace kiln
