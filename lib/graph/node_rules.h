#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// Throws an InternalError unless the node has the operands, ranks and attributes that its op's definition
/// takes for granted. Nodes from the functions in ops.h always do; those in an edited dump may not.
void checkRules(const Node& node);

}  // namespace kiln
