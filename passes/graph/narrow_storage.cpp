// Stores activations between kernels in 16 bits, where --precision lets the products round them.
//
// The conversions go inside the kernels that write and read a tensor, so none is a kernel of its own. A
// tensor is narrowed only on its way between products: it comes from one or is an operand of one, and every
// reader is a product, a norm, or a smooth step to another narrowed tensor. So indices, coordinates, masks,
// statistics, the inputs of a softmax and whatever `isExact` keep all their bits.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

bool isProduct(const Node& anchor) {
  return (anchor.op->weight || anchor.is("attention")) && !anchor.choice.impl.empty();
}

// An f32 conv of a few channels reads each where it lies. It would have to copy halves, one by one.
bool readsSingleFloats(const Node& product) {
  constexpr int64_t kFewChannels = 8;
  return product.is("packed_conv") && product.inputs[1]->dtype() == DType::F32 &&
         (product.inputs[0]->shape()[1] < kFewChannels) == true;
}

// What feeds a pole or a comparison has been marked as exact, where that matters.
bool magnifiesRounding(const std::unique_ptr<Node>& member) {
  for (int i = 0; i < std::ssize(member->inputs); ++i) {
    const Response response = responseOf(*member, i);
    if (response != Response::Smooth && response != Response::Pole) return true;
  }
  return member->op->pattern == Pattern::Procedure;
}

const Value* behindViews(const Value* value) {
  while (value->producer != nullptr && value->producer->op->pattern == Pattern::View &&
         !value->producer->inputs.empty())
    value = value->producer->inputs[0];
  return value;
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

  static bool isOperand(const Node& group, size_t input, size_t operand) {
    const Node& anchor = anchorOf(group);
    return isProduct(anchor) && operand < anchor.inputs.size() &&
           behindViews(anchor.inputs[operand]) == group.regions[0].params[input].get();
  }

  void findCandidates(const Node& group) {
    if (!group.is("fused")) return;
    const auto consider = [&](const Value* value) {
      if (value->dtype() == DType::F32 && value->producer != nullptr && value->constant() == nullptr)
        narrowed_.insert(wholeOf(value));
    };
    const Node& anchor = anchorOf(group);
    const bool passesOn =
        !anchor.is("moments") && !anchor.is("reduce") &&
        std::ranges::any_of(group.inputs, [&](const Value* input) { return isNarrowed(input); });
    for (size_t i = 0; i < group.inputs.size(); ++i) {
      if (isOperand(group, i, 0) || isOperand(group, i, 1) || isOperand(group, i, 2))
        consider(group.inputs[i]);
    }
    if (isProduct(anchor) || passesOn) consider(group.output());
  }

  void dropWhatNeedsItsBits(const Node& node) {
    constexpr size_t kAttentionMask = 3;
    if (node.marks.isInPlace) return;
    const bool isFree = node.is("fused") && anchorOf(node).op->pattern != Pattern::Procedure &&
                        std::ranges::none_of(node.regions[0].nodes,
                                             [](const auto& member) { return member->marks.isExact; }) &&
                        std::ranges::find_first_of(node.origins, keptInFp32_) == node.origins.end();
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!isFree || i > 0 || anchorOf(node).is("moments")) narrowed_.erase(wholeOf(node.outputs[i].get()));
    }
    const Node* overlay = isFree ? node.regions[0].results[0]->producedBy("overlay") : nullptr;
    if (overlay != nullptr) narrowed_.erase(wholeOf(node.output()));
    const auto toleratesRounding = [&](size_t input) {
      if (overlay != nullptr && overlay->inputs[0] == node.regions[0].params[input].get()) return false;
      const Node& anchor = anchorOf(node);
      if (anchor.is("attention") && isOperand(node, input, kAttentionMask)) return false;
      if (isOperand(node, input, 0)) return !readsSingleFloats(anchor);
      if (isOperand(node, input, 1)) return true;
      return std::ranges::none_of(node.regions[0].nodes, magnifiesRounding) &&
             (isProduct(anchor) || anchor.is("moments") || anchor.is("normalize") ||
              isNarrowed(node.output()));
    };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!isFree || !toleratesRounding(i)) narrowed_.erase(wholeOf(node.inputs[i]));
    }
  }

  const std::vector<std::string>& keptInFp32_;
  std::unordered_map<const Value*, const Value*> wholes_;
  std::unordered_set<const Value*> narrowed_;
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
  const size_t place = std::ranges::find(body.nodes, &last, &std::unique_ptr<Node>::get) - body.nodes.begin();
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
