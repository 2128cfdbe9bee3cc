#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {

void alterOpLayout(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    const Implementation* impl = backend.implementationOf(node);
    const Val altered =
        impl != nullptr && impl->op == node.op->name ? impl->alter(g, node, backend.target) : Val();
    return replaceWith(altered);
  });
}

}  // namespace kiln
