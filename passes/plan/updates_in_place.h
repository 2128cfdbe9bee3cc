// Finds where an `overlay`, or a loop of them, can work in the memory of the tensor that it changes.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// Whether each trip of the loop leaves that carried value in the memory in which it came.
bool isCarriedInPlace(const Node& loop, int carried);

/// The tensor that `value` is an update of, if nothing needs it once the update has begun. Or null.
const Value* updatedInPlace(const Graph& graph, const Value* value);

}  // namespace kiln
