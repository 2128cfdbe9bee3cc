// Between two integer ops a model goes to real values and back. Two rules shorten that way:
//
//   quantize(move(dequantize(x)) / s)  =>  move(quantize(dequantize(x) / s)), so only bytes move
//   (sums * a + dequantize(x, b) + c) / s  =>  sums * (a / s) + dequantize(x, b / s) + c / s
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

// Bounds the recursion, whatever the model.
constexpr int kDeepest = 8;

class Requantizer {
 public:
  Requantizer(GraphBuilder& g, Val scale, Val zero) : g_(g), scale_(scale), zero_(zero) {}

  /// quantize(real / scale) with no division, or no value.
  Val quantized(Value* real, int depth = 0) {
    const Node* node = real->producer;
    if (node == nullptr || depth > kDeepest) return {};
    if (isOwnDequantization(*node)) return g_.wrap(node->inputs[0]);
    if (!commutes(*node)) {
      const Val steps = divided(real, depth);
      return steps.defined() ? quantize(steps, zero_) : Val();
    }
    Vals inputs;
    for (Value* input : node->inputs) {
      inputs.push_back(input->dtype() == DType::F32 ? quantized(input, depth + 1) : g_.wrap(input));
      if (!inputs.back().defined()) return {};
    }
    return repeat(*node, inputs);
  }

 private:
  bool isOwnDequantization(const Node& node) const {
    return node.is("dequantize") &&
           node.inputs[0]->type == TensorType{zero_.dtype(), node.output()->shape()} &&
           scalarOf(node.inputs[1]) == scalarOf(scale_.value()) &&
           scalarOf(node.inputs[2]) == scalarOf(zero_.value());
  }

  // Each element of such a node is one of its inputs', and quantizing keeps their order.
  static bool commutes(const Node& node) {
    const bool picks = node.op->pattern == Pattern::View || node.op->pattern == Pattern::Movement ||
                       (node.is("pool") && reducerOf(node) == Reducer::Max);
    return picks && node.output()->uses == 1;
  }

  Val divided(Value* real, int depth) {
    if (real->constant() != nullptr) return g_.wrap(real) / scale_;
    const Node* node = real->producer;
    if (node == nullptr || depth > kDeepest) return {};
    const auto input = [&](int i) { return g_.wrap(node->inputs[i]); };
    if (node->is("dequantize")) return repeat(*node, {input(0), input(1) / scale_, input(2)});
    if (real->uses > 1) return {};
    if (node->is("mul")) {
      if (const auto product = matchWithConstant(real, "mul"); product && isInteger(product->other))
        return repeat(*node, {g_.wrap(product->other), g_.wrap(product->constant) / scale_});
      for (const int side : {0, 1}) {
        const Val part = input(side)->constant() == nullptr ? divided(node->inputs[side], depth + 1) : Val();
        if (part.defined()) return repeat(*node, {part, input(1 - side)});
      }
    } else if (node->is("add") || node->is("sub") || node->is("min") || node->is("max")) {
      const Vals parts = {divided(node->inputs[0], depth + 1), divided(node->inputs[1], depth + 1)};
      if (parts[0].defined() && parts[1].defined()) return repeat(*node, parts);
    }
    return {};
  }

  static bool isInteger(const Value* real) {
    const Node* conversion = real->producedBy("cast");
    return conversion != nullptr && kiln::isInteger(conversion->inputs[0]->dtype());
  }

  Val repeat(const Node& node, const Vals& inputs) {
    const Val result = g_.addLike(node, inputs);
    result->producer->origins = node.origins;
    return result;
  }

  GraphBuilder& g_;
  Val scale_, zero_;
};

// Far enough from F32's limits that dividing another scale by it stays finite.
bool isOrdinaryScale(std::optional<double> scale) { return scale && *scale > 0x1p-60 && *scale < 0x1p60; }

}  // namespace

void foldRequantization(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) {
    const Node* division = node.is("quantize") ? node.inputs[0]->producedBy("div") : nullptr;
    if (division == nullptr || !isOrdinaryScale(scalarOf(division->inputs[1])) || !scalarOf(node.inputs[1]) ||
        division->inputs[0]->shape() != node.output()->shape()) {
      return Vals{};
    }
    const auto single = [&](Value* value) { return g.scalar(value->dtype(), *scalarOf(value)); };
    return replaceWith(
        Requantizer(g, single(division->inputs[1]), single(node.inputs[1])).quantized(division->inputs[0]));
  });
}

}  // namespace kiln
