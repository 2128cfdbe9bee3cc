
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// A concat of a few small or finely interleaved parts is better off as one ordinary kernel.
bool isWorthPlacing(const Node& node) {
  constexpr size_t kFewParts = 4;
  constexpr int64_t kSmall = 256;
  constexpr int64_t kShortRun = 4;
  if (node.inputs.size() > kFewParts || node.marks.spare.defined()) return true;
  const TensorType& whole = node.output()->type;
  const int64_t axis = node.integer("axis");
  return typicalValue(whole.size()) > kSmall &&
         typicalValue(whole.strides()[axis] * whole.shape[axis]) >= kShortRun * std::ssize(node.inputs);
}

// Outer concats first, since the parts of a nested one lie within the outermost.
void encloseParts(Graph& graph) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!(*node)->marks.isInPlace) continue;
    TensorType& whole = (*node)->output()->type;
    if ((*node)->marks.spare.defined()) {
      const int64_t axis = (*node)->integer("axis");
      whole.layout.enclosing = withDim(whole.shape, axis, whole.shape[axis] + (*node)->marks.spare);
    }
    for (Value* part : (*node)->inputs) part->type.layout = {whole.layout.order, whole.room()};
  }
}

}  // namespace

void placeConcats(Graph& graph) {
  ValueSet dense = plainOperandsIn(graph);
  forEachGraph(graph, [&](Graph& each) { dense.insert(each.results.begin(), each.results.end()); });
  // Results of kernels that have no home yet. The whole must be allocated before its first part is written,
  // so none is placed across a node that may define its size.
  ValueSet homeless;
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    if (node.is("concat") && isWorthPlacing(node)) {
      const Ints& order = node.output()->type.layout.order;
      node.marks.isInPlace = true;
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        Value* part = node.inputs[i];
        if (!part->type.liesInOrder(order) || homeless.erase(part) == 0)
          setInput(node, i, ops::copy(g.wrap(part), order).value());
      }
    }
    const Pattern pattern = node.op->pattern;
    if (pattern == Pattern::Control || node.is("read_dim")) {
      homeless.clear();
    } else if (pattern != Pattern::Constant && pattern != Pattern::View && node.outputs.size() == 1 &&
               !node.op->updates && !dense.contains(node.output())) {
      homeless.insert(node.output());
    }
    return Vals{};
  });
  forEachGraph(graph, encloseParts);
}

}  // namespace kiln
