// The parts of a "fused" node, whose region is the body of one kernel.
#pragma once

#include "lib/graph/op.h"

namespace kiln {

/// The op that the group is built around: its Anchor or Procedure, or else its last node.
const Node& anchorOf(const Node& group);

/// The members of `body` that depend on `first`, in order.
std::vector<const Node*> membersAfter(const Graph& body, const Node& first);

/// Whether a result of `body` is one of its `moments`, or is computed from them.
bool isStatistic(const Graph& body, const Value* result);

/// For a group that ends in an op that `updates`: which of the group's inputs it updates.
std::optional<size_t> updatedInput(const Node& group);

/// For estimates before there are groups: the nodes that would join the prologue that loads `operand`.
std::vector<const Node*> expectedPrologue(const Value* operand);

}  // namespace kiln
