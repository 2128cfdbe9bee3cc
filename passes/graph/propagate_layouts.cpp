// Layouts flow forward from the schedules that care about them. A view takes the layout in which it moves
// nothing, so a transpose costs nothing until some consumer insists on another order.
#include <algorithm>
#include <map>
#include <unordered_set>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// The layout of the input that has most to say: the fullest, and of those one that a schedule chose.
Layout inheritedLayout(const Node& node) {
  const auto weight = [](const Value* input) {
    const bool computed = input->constant() == nullptr && input->producedBy("broadcast") == nullptr;
    return std::tuple(computed, input->type.extendedAxes().size(), !input->type.isPlain());
  };
  const Value* leader = nullptr;
  for (const Value* input : node.inputs) {
    if (input->rank() == node.output()->rank() && (leader == nullptr || weight(input) > weight(leader)))
      leader = input;
    if (node.op->pattern != Pattern::Elementwise && !node.is("concat")) break;
  }
  return leader == nullptr || leader->constant() != nullptr ? Layout{} : Layout{leader->type.layout.order};
}

// Whether a loop builds `value` by overlays, and so can do it wherever the result is wanted.
bool isOverlaid(const Value* value) {
  const Node* loop = value->producedBy("loop");
  if (loop == nullptr) return value->producer != nullptr && value->producer->op->updates;
  const auto output = static_cast<int64_t>(positionIn(loop->outputs, value));
  return output < loop->integer("carried") && value->shape() == loop->inputs[output]->shape() &&
         isOverlaid(loop->regions[0].results[output]);
}

class Propagation {
 public:
  explicit Propagation(const Backend& backend) : backend_(backend) {}

  void visit(GraphBuilder& g, Node& node) {
    const Pattern pattern = node.op->pattern;
    if (pattern == Pattern::Control || pattern == Pattern::Effect || node.op->updates) {
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        const Value* input = node.inputs[i];
        const bool isReadOnly = node.op->updates && input->constant() != nullptr;
        if (needsPlainMemory(node, i) && (isView(input) || isReadOnly || !input->type.isPlain()))
          relayout(g, node, i, {});
      }
    } else if (const Implementation* impl = backend_.implementationOf(node)) {
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        const std::optional<Ints> order = impl->inputOrder(node, i);
        const TensorType& type = node.inputs[i]->type;
        if (!scrambled_.contains(node.inputs[i]) && (!order || type.liesInOrder(*order))) continue;
        if (node.inputs[i]->constant() != nullptr) {
          setConstantLayout(g, node, i, Layout::ordered(*order));
        } else {
          relayout(g, node, i, order.value_or(type.layout.order));
        }
      }
      for (const auto& output : node.outputs) output->type.layout = impl->outputLayout(node);
    } else if (pattern == Pattern::View) {
      visitView(node);
    } else if (pattern != Pattern::Constant && !node.is("copy") && !node.marks.spare.defined()) {
      for (const auto& output : node.outputs) output->type.layout = inheritedLayout(node);
      if (pattern == Pattern::Elementwise) alignConstants(node);
    }
  }

  static void materializeResults(Graph& graph) {
    GraphBuilder g(graph);
    std::unordered_set<const Value*> returned;
    for (Value*& result : graph.results) {
      const Node* producer = result->producer;
      const bool computed = producer != nullptr && !isView(result) && !producer->is("constant") &&
                            (producer->regions.empty() || isOverlaid(result));
      if (computed && result->type.isPlain() && returned.insert(result).second) continue;
      g.origins = producer != nullptr ? producer->origins : std::vector<std::string>{};
      const std::string name = result->name;
      result = ops::copy(g.wrap(result)).value();
      result->name = name;
    }
  }

 private:
  void visitView(Node& node) {
    if (node.inputs.empty()) return;
    const ViewLayout view = node.op->layout ? node.op->layout(node) : ViewLayout{inheritedLayout(node)};
    node.output()->type.layout = view.layout;
    if (view.scrambles || scrambled_.contains(node.inputs[0])) scrambled_.insert(node.output());
  }

  // A constant can be stored in any order for free.
  static void alignConstants(const Node& node) {
    for (Value* input : node.inputs) {
      if (input->constant() == nullptr || input->uses > 1) continue;
      const int missing = node.output()->rank() - input->rank();
      Ints order;
      for (const int64_t axis : node.output()->type.axisOrder()) {
        if (axis >= missing) order.push_back(axis - missing);
      }
      if (!input->type.liesInOrder(order)) input->type.layout = Layout::ordered(order);
    }
  }

  void relayout(GraphBuilder& g, Node& node, int input, const Ints& order) {
    Value*& copy = copies_[{node.inputs[input], Layout::ordered(order).order}];
    if (copy == nullptr) copy = ops::copy(g.wrap(node.inputs[input]), order).value();
    setInput(node, input, copy);
  }

  const Backend& backend_;
  std::unordered_set<const Value*> scrambled_;
  std::map<std::pair<const Value*, Ints>, Value*> copies_;
};

}  // namespace

void propagateLayouts(Graph& graph, const Backend& backend) {
  Propagation propagation(backend);
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    propagation.visit(g, node);
    return Vals{};
  });
  forEachGraph(graph, Propagation::materializeResults);
}

}  // namespace kiln
