// Stores activations between kernels in 16 bits, where --precision lets the products round them.
//
// The conversions go inside the kernels that write and read a tensor, so none is a kernel of its own. A
// tensor is narrowed only on its way between products: it comes from one or is an operand of one, and every
// reader is a product, a norm, or a smooth step to another narrowed tensor. So indices, coordinates, masks,
// statistics, the inputs of a softmax and whatever `isExact` keep all their bits.
#include <algorithm>
#include <unordered_map>

#include "lib/graph/fallback_operands.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// The operands that a schedule multiplies, and may round. The generic emitters round none.
int factorsOf(const Node& anchor) {
  return anchor.choice.impl.empty() ? 0 : anchor.op->weight ? 2 : anchor.op->factors;
}

/// Whether an input of the group is, but for views, one of its anchor's operands from `first` up to `end`.
bool isOperand(const Node& group, size_t input, int first, int end) {
  const Values& operands = anchorOf(group).inputs;
  return std::any_of(operands.begin() + first, operands.begin() + end, [&](const Value* operand) {
    return behindViews(operand) == group.regions[0].params[input].get();
  });
}

// An f32 conv of a few channels reads each where it lies. It would have to copy halves, one by one.
bool readsSingleFloats(const Node& product) {
  constexpr int64_t kFewChannels = 8;
  return product.is("packed_conv") && product.inputs[1]->dtype() == DType::F32 &&
         (product.inputs[0]->shape()[1] < kFewChannels) == true;
}

// What feeds a pole or a comparison has been marked as exact, where that matters. A weight is asked apart.
bool magnifiesRounding(const std::unique_ptr<Node>& member) {
  for (int i = 0; i < std::ssize(member->inputs); ++i) {
    const Response response = responseOf(*member, i);
    if (i != member->op->weight && response != Response::Smooth && response != Response::Pole) return true;
  }
  return false;
}

/// Finds the tensors to narrow. The parts of a concat that are written in place go with their whole.
class Analysis {
 public:
  Analysis(const Graph& graph, const std::vector<std::string>& keptInFp32) : keptInFp32_(keptInFp32) {
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      for (const Value* part : (*node)->marks.isInPlace ? (*node)->inputs : Values{})
        wholes_[part] = wholeOf((*node)->output());
    }
    for (const auto& node : graph.nodes) findCandidates(*node);
    for (const Value* result : graph.results) narrowed_.erase(wholeOf(result));
    // Dropping one tensor may rule out those that were narrowed for its sake.
    for (size_t before = 0; before != narrowed_.size();) {
      before = narrowed_.size();
      for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) dropWhatNeedsItsBits(**node);
    }
  }

  bool isNarrowed(const Value* value) const { return narrowed_.contains(wholeOf(value)); }

 private:
  const Value* wholeOf(const Value* value) const {
    return wholes_.contains(value) ? wholes_.at(value) : value;
  }

  void findCandidates(const Node& group) {
    if (!group.is("fused")) return;
    const auto consider = [&](const Value* value) {
      if (value->dtype() == DType::F32 && value->producer != nullptr && value->constant() == nullptr)
        narrowed_.insert(wholeOf(value));
    };
    const Node& anchor = anchorOf(group);
    const bool passesOn =
        !summarizesRows(anchor) &&
        std::ranges::any_of(group.inputs, [&](const Value* input) { return isNarrowed(input); });
    for (size_t i = 0; i < group.inputs.size(); ++i) {
      if (isOperand(group, i, 0, factorsOf(anchor))) consider(group.inputs[i]);
    }
    if (factorsOf(anchor) > 0 || passesOn) consider(group.output());
  }

  // Whether the node is a kernel that may have any narrow tensor at all.
  bool mayRound(const Node& node) const {
    const auto isExact = [](const auto& member) { return member->marks.isExact; };
    return node.is("fused") && anchorOf(node).op->pattern != Pattern::Procedure &&
           std::ranges::none_of(node.regions[0].nodes, isExact) &&
           std::ranges::find_first_of(node.origins, keptInFp32_) == node.origins.end();
  }

  // What is updated again and again, such as a sum of windows, would gather each rounding.
  static bool mayWriteNarrow(const Node& group, size_t output) {
    return !updatedInput(group) && !isStatistic(group.regions[0], group.regions[0].results[output]);
  }

  bool mayReadNarrow(const Node& group, size_t input) const {
    if (updatedInput(group) == input) return false;
    const Node& anchor = anchorOf(group);
    const int factors = factorsOf(anchor);
    if (factors > 0) {
      // Such as attention's mask.
      if (isOperand(group, input, factors, ownOperandCount(anchor))) return false;
      if (isOperand(group, input, 0, 1)) return !readsSingleFloats(anchor);
      if (isOperand(group, input, 1, 2))
        return !anchor.op->weight || responseOf(anchor, 1) == Response::Smooth;
    }
    // Any other input passes through the group's further members, towards a result that is rough anyway.
    return std::ranges::none_of(group.regions[0].nodes, magnifiesRounding) &&
           (factors > 0 || anchor.op->normalizes || isNarrowed(group.output()));
  }

  void dropWhatNeedsItsBits(const Node& node) {
    if (node.marks.isInPlace) return;
    const bool rounds = mayRound(node);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!rounds || !mayWriteNarrow(node, i)) narrowed_.erase(wholeOf(node.outputs[i].get()));
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!rounds || !mayReadNarrow(node, i)) narrowed_.erase(wholeOf(node.inputs[i]));
    }
  }

  const std::vector<std::string>& keptInFp32_;
  std::unordered_map<const Value*, const Value*> wholes_;
  ValueSet narrowed_;
};

/// Puts a cast of `value` into a group's body at `place`, and has the later members read that instead.
Value* insertCast(Graph& body, size_t place, Value* value, DType dtype) {
  GraphBuilder g(body);
  if (value->producer != nullptr) g.origins = value->producer->origins;
  Value* converted = ops::cast(g.wrap(value), dtype).value();
  converted->type.layout = value->type.layout;
  converted->name = value->name;
  std::rotate(body.nodes.begin() + static_cast<ptrdiff_t>(place), body.nodes.end() - 1, body.nodes.end());
  for (size_t i = place + 1; i < body.nodes.size(); ++i)
    std::ranges::replace(body.nodes[i]->inputs, value, converted);
  return converted;
}

void narrowResult(Node& group, DType dtype) {
  Graph& body = group.regions[0];
  Node& last = *body.results[0]->producer;
  const size_t place = positionIn(body.nodes, &last);
  if (&last == &anchorOf(group) && last.is("copy")) {  // It stays last, for the schedule that transposes.
    insertCast(body, place, last.inputs[0], dtype);
    last.output()->type.dtype = dtype;
  } else {
    body.results[0] = insertCast(body, place + 1, body.results[0], dtype);
  }
}

}  // namespace

void narrowStorage(Graph& graph, DType dtype, const std::vector<std::string>& keptInFp32) {
  forEachGraph(graph, [&](Graph& each) {
    const Analysis analysis(each, keptInFp32);
    for (const auto& node : each.nodes) {
      for (size_t i = 0; node->is("fused") && i < node->inputs.size(); ++i) {
        if (!analysis.isNarrowed(node->inputs[i])) continue;
        Value* param = node->regions[0].params[i].get();
        param->type.dtype = dtype;
        insertCast(node->regions[0], 0, param, DType::F32);
      }
      if (node->outputs.empty() || !analysis.isNarrowed(node->output())) continue;
      if (node->is("fused")) narrowResult(*node, dtype);
      node->output()->type.dtype = dtype;
    }
  });
}

}  // namespace kiln
