#include <unordered_map>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {

void boundViewChains(Graph& graph) {
  constexpr int kLongestChain = 12;
  std::unordered_map<const Value*, int> lengths;
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    if (node.op->pattern != Pattern::View || node.inputs.empty()) return Vals{};
    if (lengths[node.inputs[0]] == kLongestChain)
      setInput(node, 0, ops::copy(g.wrap(node.inputs[0])).value());
    lengths[node.output()] = lengths[node.inputs[0]] + 1;
    return Vals{};
  });
}

}  // namespace kiln
