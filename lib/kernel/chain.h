// Groups that run as one kernel, depth first. A task takes one box of the last group's result, and first
// computes into scratch what that needs of each group before. See Marks::isChained.
#pragma once

#include "lib/kernel/backend.h"

namespace kiln {

/// In the order in which they run.
using Chain = std::vector<const Node*>;

/// Whether the tensor lies between two groups of a chain, and so is never stored whole.
bool isChained(const Value* value);

/// The group, after those that are chained to it.
Chain chainEndingIn(const Node& group);

/// The box of each group's result that `last` depends on.
std::vector<Box> boxesOf(const Chain& chain, const Box& last);

/// Writes the kernel's one stage. `ports` are those of each group, and have no buffer for a chained tensor.
void scheduleChain(const Backend& backend, Kernel& kernel, const Chain& chain, std::vector<Ports>& ports);

}  // namespace kiln
