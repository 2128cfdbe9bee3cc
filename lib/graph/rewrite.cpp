#include "lib/graph/rewrite.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "lib/graph/op.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

bool isUnused(const Node& node) {
  return node.op->pattern != Pattern::Effect &&
         std::ranges::all_of(node.outputs, [](const auto& output) { return output->uses == 0; });
}

class Sweep {
 public:
  explicit Sweep(Graph& graph) : graph_(graph) {}

  void run(const Rule& rule) {
    countUses(graph_);
    releaseUnused();
    GraphBuilder builder(graph_);
    for (auto& node : std::exchange(graph_.nodes, {})) {
      if (!released_.contains(node.get())) {
        redirect(node->inputs);
        builder.origins = node->origins;
        if (const Vals values = rule(builder, *node); !values.empty()) replace(*node, values);
      }
      graph_.nodes.push_back(std::move(node));
    }
    redirect(graph_.results);
    releaseUnused();
    std::erase_if(graph_.nodes, [&](const auto& node) { return released_.contains(node.get()); });
  }

 private:
  void redirect(Values& values) const {
    for (Value*& value : values) {
      if (const auto found = replacements_.find(value); found != replacements_.end()) value = found->second;
    }
  }

  void replace(Node& node, const Vals& values) {
    KILN_CHECK(values.size() == node.outputs.size());
    for (int i = 0; i < std::ssize(values); ++i) {
      Value* old = node.output(i);
      Value* value = values[i].value();
      if (old->dtype() != value->dtype() || old->shape() != value->shape()) {
        bug("a rewrite of {} turned {} into {}", node.op->name, toString(old->type), toString(value->type));
      }
      if (value->name.empty()) value->name = old->name;
      value->uses += std::exchange(old->uses, 0);
      replacements_[old] = value;
    }
    // A node that a pattern swallowed lives on in the origins of the pattern's replacement.
    Node* heir = values[0]->producer;
    const bool inherits = heir != nullptr && !heir->is("constant") && heir->origins == node.origins;
    release(node, inherits ? heir : nullptr);
  }

  // Frees constants as soon as they are dead, so that folding never holds many versions of the weights.
  void release(Node& first, Node* heir) {
    std::vector<Node*> pending = {&first};
    while (!pending.empty()) {
      Node& node = *pending.back();
      pending.pop_back();
      if (!released_.insert(&node).second) continue;
      if (heir != nullptr && !node.is("constant")) {
        for (const std::string& origin : node.origins) {
          if (std::ranges::count(heir->origins, origin) == 0)
            heir->origins.insert(heir->origins.begin(), origin);
        }
      }
      node.attrs.clear();
      for (Value* input : node.inputs) {
        if (--input->uses == 0 && input->producer != nullptr && isUnused(*input->producer))
          pending.push_back(input->producer);
      }
    }
  }

  void releaseUnused() {
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (isUnused(**node)) release(**node, nullptr);
    }
  }

  Graph& graph_;
  std::unordered_map<const Value*, Value*> replacements_;
  std::unordered_set<const Node*> released_;
};

}  // namespace

void rewrite(Graph& graph, const Rule& rule) {
  forEachGraph(graph, [&](Graph& each) { Sweep(each).run(rule); });
}

void setInput(Node& node, int input, Value* value) {
  --node.inputs[input]->uses;
  ++value->uses;
  node.inputs[input] = value;
}

void setConstantLayout(GraphBuilder& g, Node& node, int input, Layout layout) {
  setInput(node, input, g.constant(*node.inputs[input]->constant()).value());
  node.inputs[input]->type.layout = std::move(layout);
}

void countUses(Graph& graph) {
  for (const auto& param : graph.params) param->uses = 0;
  for (const auto& node : graph.nodes) {
    for (const auto& output : node->outputs) output->uses = 0;
    for (Value* input : node->inputs) ++input->uses;
  }
  for (Value* result : graph.results) ++result->uses;
}

void forEachGraph(Graph& graph, const std::function<void(Graph&)>& visit) {
  for (const auto& node : graph.nodes) {
    if (node->op->pattern != Pattern::Control) continue;
    for (Graph& region : node->regions) forEachGraph(region, visit);
  }
  visit(graph);
}

ValueSet collectBackward(Graph& graph, const std::function<Values(const Node&, bool isCollected)>& pick) {
  ValueSet values;
  const auto isCollected = [&](const auto& output) { return values.contains(output.get()); };
  forEachGraph(graph, [&](Graph& each) {
    for (auto node = each.nodes.rbegin(); node != each.nodes.rend(); ++node) {
      for (const Value* input : pick(**node, std::ranges::any_of((*node)->outputs, isCollected)))
        values.insert(input);
    }
  });
  return values;
}

ValueSet plainOperandsIn(Graph& graph) {
  return collectBackward(graph, [](const Node& node, bool) {
    Values plain;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (needsPlainMemory(node, i)) plain.push_back(node.inputs[i]);
    }
    return plain;
  });
}

}  // namespace kiln
