// Convs that compute several neighbouring outputs, their phases, as extra channels.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/window.h"

namespace kiln {

/// [N, groups * phases... * O, q...] as [N, groups * O, q * phases...], of which `size` is kept from `crop`
/// on.
Val interleavePhases(Val phases, const Ints& strides, int64_t groups, const Exprs& crop, const Shape& size);

/// ops::convTranspose as such a conv. No axis may have both a stride and a dilation.
Val convTransposeByPhases(Val x, Val weight, const Window& window, int64_t groups);

}  // namespace kiln
