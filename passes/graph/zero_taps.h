// For the passes that fill out a conv's weight with zeros.
#pragma once

#include <functional>

#include "lib/graph/builder.h"

namespace kiln {

/// Notes on `conv` which of its taps are real, given the `rewrite` that made its weight from one of `shape`.
/// There may be 1 channel in that if `rewrite` treats them alike. `earlier` says which taps were real before.
void noteZeroTaps(Val conv, const std::function<Val(Val)>& rewrite, const Shape& shape,
                  const std::optional<Tensor>& earlier = {});

}  // namespace kiln
