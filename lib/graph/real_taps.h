// A conv that stands for another op may have its weight filled out with zeros. Those are no real taps: they
// take no part in the sum, even where the input is not finite.
#pragma once

#include <optional>

#include "lib/graph/graph.h"

namespace kiln {

/// `real` is Bool [outputs, channels or 1, filter...].
void setRealTaps(Node& conv, const Tensor& real);
/// Nothing if all are.
std::optional<Tensor> realTapsOf(const Node& conv);

}  // namespace kiln
