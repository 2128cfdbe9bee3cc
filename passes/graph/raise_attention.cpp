#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

/// The producer of a value that nothing else reads, if it is `op`.
const Node* soleProducer(const Value* value, std::string_view op) {
  return value->uses == 1 ? value->producedBy(op) : nullptr;
}

struct ScaledProduct {
  const Node* product;
  double scale;
};

// matmul(query, keys), alone or multiplied or divided by a number
std::optional<ScaledProduct> matchScaledProduct(const Value* value) {
  const Value* unscaled = value;
  std::optional<double> scale = 1;
  if (const auto scaled = matchWithConstant(value, "mul")) {
    unscaled = scaled->other;
    scale = scalarOf(scaled->constant);
  } else if (const Node* quotient = value->producedBy("div")) {
    const std::optional<double> divisor = scalarOf(quotient->inputs[1]);
    unscaled = quotient->inputs[0];
    scale = divisor.value_or(0) != 0 ? std::optional(1 / *divisor) : std::nullopt;
  }
  const Node* product = soleProducer(unscaled, "matmul");
  if (product == nullptr || !scale || value->uses != 1 || unscaled->shape() != value->shape())
    return std::nullopt;
  return ScaledProduct{product, *scale};
}

// matmul(softmax(scaled product + bias), values), with or without the bias
Val matchAttention(GraphBuilder& g, const Node& node) {
  const Node* softmax = node.is("matmul") ? soleProducer(node.inputs[0], "softmax") : nullptr;
  if (softmax == nullptr || softmax->flag("log") ||
      softmax->get<Ints>("axes") != Ints{node.output()->rank() - 1})
    return {};
  const Value* scores = softmax->inputs[0];
  std::optional<ScaledProduct> scaled = matchScaledProduct(scores);
  Val bias;
  const Node* sum = soleProducer(scores, "add");
  for (int i = 0; sum != nullptr && i < 2 && !scaled; ++i) {
    if (sum->inputs[i]->shape() == scores->shape()) scaled = matchScaledProduct(sum->inputs[i]);
    bias = g.wrap(sum->inputs[1 - i]);
  }
  if (!scaled) return {};
  g.origins = scaled->product->origins;
  for (const Node* part : {softmax, &node}) {
    for (const std::string& origin : part->origins) {
      if (std::ranges::count(g.origins, origin) == 0) g.origins.push_back(origin);
    }
  }
  const Values& factors = scaled->product->inputs;
  return ops::attention(g.wrap(factors[0]), g.wrap(factors[1]), g.wrap(node.inputs[1]), scaled->scale, bias);
}

}  // namespace

void raiseAttention(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    const Val raised = matchAttention(g, node);
    if (!raised.defined()) return Vals{};
    const auto takesIt = [&](const Implementation* impl) {
      return impl->op == "attention" && impl->refusal(*raised->producer, backend.target).empty();
    };
    return std::ranges::any_of(backend.implementations(), takesIt) ? Vals{raised} : Vals{};
  });
}

}  // namespace kiln
