// An output that is an input with a little appended or overwritten, as a decoder's keys and values are, may
// lie where that input does. This sets Marks::spare on such a concat or scatter. Nothing else may read the
// input, whose strides then differ.
#include <unordered_map>

#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {

void continueCaches(Graph& graph) {
  constexpr int64_t kMostSpare = INT32_MAX;
  std::unordered_map<const Value*, int> reads, returns;
  const ValueSet dense = plainOperandsIn(graph);
  for (const Value* result : graph.results) ++returns[result];
  for (const auto& node : graph.nodes) {
    for (const Value* input : node->inputs) ++reads[input];
  }
  for (const auto& node : graph.nodes) {
    if (!node->is("concat") && !node->is("scatter")) continue;
    const Value *past = node->inputs[0], *present = node->output();
    if (past->producer != nullptr || reads[past] + returns[past] != 1 || returns[present] != 1) continue;
    if (node->is("scatter")) {
      node->marks.spare = Expr(0);
    } else if (!past->shape()[node->integer("axis")].isConst() && !dense.contains(present)) {
      node->marks.spare = makeSymbol("spare", {0, kMostSpare}, 0);
    }
  }
}

}  // namespace kiln
