// The one way in which passes change a graph: a single sweep that may replace each node.
#pragma once

#include <functional>

#include "lib/graph/builder.h"

namespace kiln {

/// Returns values that replace the node's outputs, or none to keep the node. Nodes that it adds go before the
/// node and are not visited. It sees its inputs as already rewritten, and may change it in place.
using Rule = std::function<Vals(GraphBuilder&, Node&)>;

/// A rule's answer for a node of one output, from a value that may be undefined.
inline Vals replaceWith(Val value) { return value.defined() ? Vals{value} : Vals{}; }

/// Applies `rule` to each node in order, in the regions of control flow too, and drops what is left unused.
/// Takes linear time.
void rewrite(Graph& graph, const Rule& rule);

/// Points one of a node's inputs at another value, from within a rule.
void setInput(Node& node, int input, Value* value);
/// Gives the node a twin of a constant input, which is stored in another layout.
void setConstantLayout(GraphBuilder& g, Node& node, int input, Layout layout);

/// Brings `Value::uses` up to date, as `rewrite` does. It leaves the graph's regions alone.
void countUses(Graph& graph);

/// Calls `visit` on the graph and on each region of control flow within it, inner ones first.
void forEachGraph(Graph& graph, const std::function<void(Graph&)>& visit);

using ValueSet = std::unordered_set<const Value*>;
/// Walks each graph backward, and collects the inputs that `pick` returns for each node. It is told whether
/// an output of that node has been collected.
ValueSet collectBackward(Graph& graph, const std::function<Values(const Node&, bool isCollected)>& pick);
/// The values that some node needs in plain memory: see `needsPlainMemory`.
ValueSet plainOperandsIn(Graph& graph);

}  // namespace kiln
