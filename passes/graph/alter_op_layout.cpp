#include "lib/graph/fallback_operands.h"
#include "lib/graph/rewrite.h"
#include "lib/kernel/fallback.h"
#include "lib/support/error.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

void finishGuard(GraphBuilder& g, const Node& original, Node& product, Value* allClear) {
  auto& nodes = g.graph().nodes;
  const bool isNew = &product != &original;
  KILN_CHECK(!isNew || (nodes.back().get() == &product && product.op->weight));
  const ptrdiff_t end = std::ssize(nodes);
  setFallbackOperands(product, fallbackOperands(g, original, product, allClear));
  // It must follow the operands that have just been made.
  if (isNew) std::rotate(nodes.begin() + end - 1, nodes.begin() + end, nodes.end());
}

}  // namespace

void alterOpLayout(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    // A schedule sees only the op's own operands.
    Value* allClear = isGuarded(node) ? node.inputs[ownOperandCount(node) + kAllClear] : nullptr;
    if (allClear != nullptr) setFallbackOperands(node, {});
    const Implementation* impl = backend.implementationOf(node);
    const Val altered =
        impl != nullptr && impl->op == node.op->name ? impl->alter(g, node, backend.target) : Val();
    Node& product = altered.defined() ? *altered->producer : node;
    if (allClear != nullptr) finishGuard(g, node, product, allClear);
    product.marks.realTaps.clear();
    return replaceWith(altered);
  });
}

}  // namespace kiln
