// (conv(x, w) + b) * s + t  =>  conv(x, w * s) + (b * s + t). Constant folding then does the arithmetic.
#include <cmath>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

// Narrow floats are left alone: their weights would round twice.
bool isContraction(const Value* value) {
  const bool contracts = value->producedBy("conv") != nullptr || value->producedBy("matmul") != nullptr;
  return contracts && value->uses == 1 && (value->dtype() == DType::F32 || value->dtype() == DType::F64);
}

// The arithmetic that this pass adds is constant, though not yet folded.
bool willFold(const Value* value) {
  const Node* node = value->producer;
  if (node == nullptr || node->is("constant")) return node != nullptr;
  const bool arithmetic = node->is("mul") || node->is("add") || node->is("reshape");
  return arithmetic && node->inputs.back()->constant() != nullptr && node->inputs[0]->constant() != nullptr;
}

struct Biased {
  Value* product;
  Value* bias;  // May be null.
};

std::optional<Biased> matchBiased(Value* value) {
  if (isContraction(value)) return Biased{value, nullptr};
  const Node* sum = value->producedBy("add");
  for (int i = 0; sum != nullptr && value->uses == 1 && i < 2; ++i) {
    Value* product = sum->inputs[i];
    if (isContraction(product) && product->shape() == value->shape() && willFold(sum->inputs[1 - i]))
      return Biased{product, sum->inputs[1 - i]};
  }
  return std::nullopt;
}

bool isFinitePerChannel(const Tensor& scale, int axesAfterChannel) {
  const int channelAxis = scale.rank() - 1 - axesAfterChannel;
  if (scale.size() != (channelAxis < 0 ? 1 : scale.shape()[channelAxis])) return false;
  for (int64_t i = 0; i < scale.size(); ++i) {
    if (!std::isfinite(scale.getDouble(i))) return false;
  }
  return true;
}

Val foldScale(GraphBuilder& g, const Biased& biased, Val scale) {
  const Node& node = *biased.product->producer;
  const Val weight = g.wrap(node.inputs[1]);
  const Tensor& factors = *scale->constant();
  const bool isConv = node.is("conv");
  if (weight->constant() == nullptr || !isFinitePerChannel(factors, isConv ? weight.rank() - 2 : 0))
    return {};
  Ints shape(isConv ? weight.rank() : 1, 1);
  shape[0] = factors.size();
  const Val scaled = g.addLike(node, {g.wrap(node.inputs[0]), weight * g.constant(factors.reshaped(shape))});
  g.origins.insert(g.origins.begin(), node.origins.begin(), node.origins.end());
  scaled->producer->origins = g.origins;
  return biased.bias == nullptr ? scaled : scaled + g.wrap(biased.bias) * scale;
}

Val fold(GraphBuilder& g, const Node& node) {
  if (!node.is("mul") && !node.is("add")) return {};
  const auto operands = matchWithConstant(node.output(), node.op->name);
  const auto biased = operands ? matchBiased(operands->other) : std::nullopt;
  if (!biased) return {};
  if (node.is("mul")) return foldScale(g, *biased, g.wrap(operands->constant));
  if (biased->bias == nullptr) return {};
  return g.wrap(biased->product) + (g.wrap(biased->bias) + g.wrap(operands->constant));
}

}  // namespace

void foldScales(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) { return replaceWith(fold(g, node)); });
}

}  // namespace kiln
