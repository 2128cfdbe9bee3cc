#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// The sum inside `value`, if that is sum(x, axes) / count.
const Node* matchMean(const Value* value) {
  const Node* quotient = value->producedBy("div");
  const Node* sum = quotient != nullptr ? quotient->inputs[0]->producedBy("reduce") : nullptr;
  if (sum == nullptr || reducerOf(*sum) != Reducer::Sum || value->shape() != sum->output()->shape())
    return nullptr;
  const Expr count = product(permuted(sum->inputs[0]->shape(), sum->get<Ints>("axes")));
  if (!count.isConst()) {
    const Node* converted = quotient->inputs[1]->producedBy("cast");
    const Node* size = converted != nullptr ? converted->inputs[0]->producedBy("dims") : nullptr;
    return size != nullptr && size->get<Exprs>("values") == Exprs{count} ? sum : nullptr;
  }
  return scalarOf(quotient->inputs[1]) == static_cast<double>(count.value()) ? sum : nullptr;
}

// x / root, where root is sqrt(mean(x * x) + epsilon). If x is y - mean(y), the norm centres y.
Val matchNorm(GraphBuilder& g, Value* x, const Value* root) {
  if (root->producedBy("sqrt") == nullptr) return {};
  const auto padded = matchWithConstant(root->producer->inputs[0], "add");
  const Node* sum = padded && scalarOf(padded->constant) ? matchMean(padded->other) : nullptr;
  const Node* square = sum != nullptr ? sum->inputs[0]->producedBy("mul") : nullptr;
  if (square == nullptr || square->inputs != Values{x, x}) return {};

  const Ints& axes = sum->get<Ints>("axes");
  const Node* difference = x->producedBy("sub");
  const Node* total = difference != nullptr ? matchMean(difference->inputs[1]) : nullptr;
  const bool centers =
      total != nullptr && total->inputs[0] == difference->inputs[0] && total->get<Ints>("axes") == axes;
  return ops::normalize(g.wrap(centers ? difference->inputs[0] : x), axes, *scalarOf(padded->constant),
                        centers);
}

// x / root, or x * (1 / root)
Val matchDivision(GraphBuilder& g, const Node& node) {
  if (node.is("div")) return matchNorm(g, node.inputs[0], node.inputs[1]);
  for (int i = 0; node.is("mul") && i < 2; ++i) {
    const Node* reciprocal = node.inputs[i]->producedBy("div");
    if (reciprocal != nullptr && scalarOf(reciprocal->inputs[0]) == 1 &&
        reciprocal->inputs[0]->rank() <= node.inputs[1 - i]->rank()) {
      return matchNorm(g, node.inputs[1 - i], reciprocal->inputs[1]);
    }
  }
  return {};
}

}  // namespace

void raiseNorms(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) { return replaceWith(matchDivision(g, node)); });
}

}  // namespace kiln
