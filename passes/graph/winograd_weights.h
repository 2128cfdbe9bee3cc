#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// The value of a "winograd_weight_transform" node, computed in float64 on all cores.
Tensor transformWinogradWeight(const Node& node, const Tensor& weight);

}  // namespace kiln
