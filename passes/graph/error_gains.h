// How much a network magnifies the rounding error of each of its layers, from its structure alone.
#pragma once

#include <unordered_map>

#include "lib/graph/graph.h"

namespace kiln {

/// For each value: the squared relative error of its graph's results, over a small one of its own that causes
/// that. A region counts as a network of its own.
std::unordered_map<const Value*, double> errorGainsIn(Graph& graph);

}  // namespace kiln
