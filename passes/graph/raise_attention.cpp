#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

/// The producer of a value that nothing else reads, if it is `op`.
const Node* soleProducer(const Value* value, OpName op) {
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

struct Scores {
  ScaledProduct product;
  Values biases;  ///< Each broadcasts to the `shapes` entry beside it, which is the scores' own shape, or a
                  ///< reshape of it.
  std::vector<Shape> shapes;
};

// A scaled product plus any number of biases. Windowed attention adds its mask between two reshapes.
std::optional<Scores> matchScores(const Value* value, int depth = 0) {
  constexpr int kDeepest = 6;
  if (const auto scaled = matchScaledProduct(value)) return Scores{*scaled};
  if (depth == kDeepest) return std::nullopt;
  if (const Node* view = soleProducer(value, "reshape")) return matchScores(view->inputs[0], depth + 1);
  const Node* sum = soleProducer(value, "add");
  for (int i = 0; sum != nullptr && i < 2; ++i) {
    std::optional<Scores> scores =
        sum->inputs[i]->shape() == value->shape() ? matchScores(sum->inputs[i], depth + 1) : std::nullopt;
    if (!scores) continue;
    scores->biases.push_back(sum->inputs[1 - i]);
    scores->shapes.push_back(value->shape());
    return scores;
  }
  return std::nullopt;
}

// As views of the scores' whole shape, which are neither folded nor stored, so the sum is made as it is read.
Val totalBias(GraphBuilder& g, const Scores& scores, const Shape& shape) {
  using namespace ops;
  if (scores.biases.size() == 1 && scores.shapes[0] == shape) return g.wrap(scores.biases[0]);
  Val total;
  for (size_t i = 0; i < scores.biases.size(); ++i) {
    const Val bias = reshape(broadcast(g.wrap(scores.biases[i]), scores.shapes[i]), shape);
    total = i == 0 ? bias : total + bias;
  }
  return total;
}

// matmul(softmax(scores), values)
Val matchAttention(GraphBuilder& g, const Node& node) {
  const Node* softmax = node.is("matmul") ? soleProducer(node.inputs[0], "softmax") : nullptr;
  if (softmax == nullptr || softmax->flag("log") ||
      softmax->get<Ints>("axes") != Ints{node.output()->rank() - 1})
    return {};
  const std::optional<Scores> scores = matchScores(softmax->inputs[0]);
  if (!scores || scores->product.product->output()->shape() != softmax->output()->shape()) return {};
  const ScaledProduct* scaled = &scores->product;
  g.origins = scaled->product->origins;
  for (const Node* part : {softmax, &node}) addOrigins(g.origins, part->origins);
  const Values& factors = scaled->product->inputs;
  return ops::attention(g.wrap(factors[0]), g.wrap(factors[1]), g.wrap(node.inputs[1]), scaled->scale,
                        totalBias(g, *scores, softmax->output()->shape()));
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
