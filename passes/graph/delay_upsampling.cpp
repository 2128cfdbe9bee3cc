// f(repeat(x)) => repeat(f(x)), for each f that treats the copies of an element alike.
#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

Vals elementwiseFirst(GraphBuilder& g, const Node& node, const Ints& factors) {
  Vals inputs;
  for (Value* input : node.inputs) {
    const Node* other = input->producedBy("repeat");
    const bool isAlike = other != nullptr && other->get<Ints>("factors") == factors;
    const bool isUniform = std::equal(input->shape().rbegin(), input->shape().rend(), factors.rbegin(),
                                      [](Expr size, int64_t factor) { return size == 1 || factor == 1; });
    if (!isAlike && !isUniform) return {};
    inputs.push_back(g.wrap(isAlike ? other->inputs[0] : input));
  }
  return {repeat(g.addLike(node, inputs), factors)};
}

// Copies change neither a mean nor a variance.
Vals momentsFirst(Val x, const Ints& axes, Ints factors) {
  for (const int64_t axis : axes) factors[axis] = 1;
  const auto [mean, variance] = moments(x, axes);
  return {repeat(mean, factors), repeat(variance, factors)};
}

Vals pointwiseConvFirst(GraphBuilder& g, const Node& node, Val x, const Ints& factors) {
  Window window = Window::of(node);
  if (factors[1] != 1 || !window.isPointwiseOn(node.inputs[0]->shape())) return {};
  window.size.assign(x.shape().begin() + 2, x.shape().end());
  return {repeat(conv(x, g.wrap(node.inputs[1]), window, node.integer("groups")), factors)};
}

}  // namespace

void delayUpsampling(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) -> Vals {
    const auto found = std::ranges::find_if(
        node.inputs, [](const Value* input) { return input->producedBy("repeat") != nullptr; });
    if (found == node.inputs.end() || node.outputs.empty() || (*found)->rank() != node.output()->rank())
      return {};
    const Val x = g.wrap((*found)->producer->inputs[0]);
    const Ints& factors = (*found)->producer->get<Ints>("factors");
    if (node.op->pattern == Pattern::Elementwise && !node.is("copy"))
      return elementwiseFirst(g, node, factors);
    if (node.is("moments")) return momentsFirst(x, node.get<Ints>("axes"), factors);
    if (node.is("normalize")) return {repeat(g.addLike(node, {x}), factors)};
    return node.is("conv") && found == node.inputs.begin() ? pointwiseConvFirst(g, node, x, factors) : Vals{};
  });
}

}  // namespace kiln
