// The graph as text.
#pragma once

#include <string>

#include "lib/graph/graph.h"

namespace kiln {

/// One line a node. Large constants are summarised.
std::string toString(const Graph& graph);

}  // namespace kiln
