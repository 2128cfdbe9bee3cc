// In a U-Net, a norm's elementwise step and its activation feed both the next conv and a skip connection, and
// so need a pass over memory of their own. With a copy of those steps for each, both do them in passing.
// A concat takes the raw tensor, and the steps follow it, for that tensor's channels.
#include <algorithm>
#include <unordered_map>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

bool isPerChannel(const Value* value, int rank) {
  const Shape& shape = value->shape();
  const int spatial = std::min(value->rank(), rank - 2);
  return product({shape.end() - spatial, shape.end()}) == 1;
}

/// The elementwise steps from one stored tensor to `result`, whose other operands vary only by channel.
struct Activation {
  explicit Activation(Value* result) {
    std::unordered_map<const Value*, int> reads = {{result, result->uses - 1}};
    for (Values pending = {result}; !pending.empty();) {
      Value* value = pending.back();
      pending.pop_back();
      const Node* node = value->producer;
      if (++reads[value] < value->uses || node == nullptr || node->op->pattern != Pattern::Elementwise ||
          node->is("copy"))
        continue;
      reads.erase(value);
      steps.insert(steps.begin(), node);
      std::ranges::copy_if(node->inputs, std::back_inserter(pending),
                           [&](const Value* input) { return !isPerChannel(input, result->rank()); });
    }
    // A tensor that nothing else reads is not stored: the steps are then its producer's epilogue.
    const auto [only, count] = *reads.begin();
    if (reads.size() == 1 && !steps.empty() && count < only->uses && only->type == result->type)
      source = *std::ranges::find(steps[0]->inputs, only);
  }

  /// The steps again, on all channels of `whole`, of which the source's are those from `first` on.
  Val applyTo(Val whole, Expr first) const {
    GraphBuilder& g = whole.builder();
    const Expr channels = source->shape()[1];
    std::unordered_map<const Value*, Val> twins = {{source, whole}};
    for (const Node* step : steps) {
      Vals inputs;
      for (Value* input : step->inputs) {
        Val operand = twins.contains(input) ? twins.at(input) : g.wrap(input);
        if (const int axis = operand.rank() - whole.rank() + 1;
            !twins.contains(input) && axis >= 0 && operand.dim(axis) != 1) {
          const Exprs none(operand.rank(), 0);
          operand = pad(operand, g.scalar(operand.dtype(), 1), withDim(none, axis, first),
                        withDim(none, axis, whole.dim(1) - first - channels));
        }
        inputs.push_back(operand);
      }
      twins[step->output()] = g.addLike(*step, inputs);
    }
    const Val result = twins.at(steps.back()->output());
    if (whole.dim(1) == channels) return result;
    const Val channel = g.iota(withDim(Shape(whole.rank(), 1), 1, whole.dim(1)), 1) - g.dim(first);
    return select((channel >= 0) & (channel < g.dim(channels)), result, whole);
  }

  std::vector<const Node*> steps;
  Value* source = nullptr;  ///< Null if there is no such tensor.
};

bool hasPrologue(const Node& node, const Backend& backend) {
  const Implementation* impl = backend.implementationOf(node);
  return impl != nullptr && node.op->weight && impl->prologue(node, 0) != Prologue::Views;
}

}  // namespace

void delayActivations(Graph& graph, const Backend& backend) {
  ValueSet takenInPrologues;
  std::unordered_map<const Value*, int> takers;  // Readers that would do the steps in passing.
  forEachGraph(graph, [&](const Graph& each) {
    for (const auto& node : each.nodes) {
      for (const Value* term : node->is("add") ? node->inputs : Values{}) ++takers[term];
      if (!hasPrologue(*node, backend)) continue;
      takenInPrologues.insert(node->inputs[0]);
      ++takers[node->inputs[0]];
    }
  });
  rewrite(graph, [&](GraphBuilder& g, Node& node) -> Vals {
    if (hasPrologue(node, backend) && node.inputs[0]->uses == 2 && takers[node.inputs[0]] == 2) {
      const Activation activation(node.inputs[0]);
      if (activation.source != nullptr)
        setInput(node, 0, activation.applyTo(g.wrap(activation.source), 0).value());
    }
    if (!node.is("concat") || node.integer("axis") != 1 || node.output()->uses != 1 ||
        !takenInPrologues.contains(node.output()))
      return {};
    Expr first = 0;
    for (size_t i = 0; i < node.inputs.size(); first = first + node.inputs[i++]->shape()[1]) {
      if (node.inputs[i]->uses != 2 || !takenInPrologues.contains(node.inputs[i])) continue;
      const Activation activation(node.inputs[i]);
      if (activation.source == nullptr) continue;
      Vals parts = g.wrap(node.inputs);
      parts[i] = g.wrap(activation.source);
      return {activation.applyTo(g.addLike(node, parts), first)};
    }
    return {};
  });
}

}  // namespace kiln
