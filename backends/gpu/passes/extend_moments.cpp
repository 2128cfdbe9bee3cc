// Lets the kernel that finds moments also do the arithmetic on them, such as a norm's
// gamma / sqrt(variance + epsilon), and pool them for a group norm. Each would otherwise be a launch for one
// value of each channel.
#include <algorithm>
#include <unordered_map>

#include "backends/gpu/passes/passes.h"
#include "lib/graph/rewrite.h"

namespace kiln::gpu {
namespace {

/// What stands for `value` in the body of the group that makes it.
Value* insideOf(const Value* value) {
  const Node& group = *value->producer;
  return group.regions[0].results[positionIn(group.outputs, value)];
}

bool isMoment(const Value* value) {
  return value->producedBy("fused") != nullptr && insideOf(value)->producedBy("moments") != nullptr;
}

/// The group whose moments are all that `group` needs, element by element, besides constants. Or null.
Node* soleSourceOf(const Node& group) {
  const auto isSimple = [](const auto& member) {
    return member->is("constant") || member->is("reshape") || member->op->pattern == Pattern::Elementwise;
  };
  if (!group.is("fused") || !std::ranges::all_of(group.regions[0].nodes, isSimple) ||
      !group.output()->type.layout.enclosing.empty())
    return nullptr;
  Node* source = nullptr;
  for (const Value* input : group.inputs) {
    if (input->constant() != nullptr) continue;
    if (!isMoment(input) || input->shape() != group.output()->shape()) return nullptr;
    if (source != nullptr && source != input->producer) return nullptr;
    source = input->producer;
  }
  return source;
}

/// If `group` only pools the moments of a scheduled kernel, that kernel takes this over and its results stand
/// for the group's.
Vals pooledAtSource(GraphBuilder& g, const Node& group) {
  if (!group.is("fused") || !anchorOf(group).attrs.contains("pools")) return {};
  Values moments = group.inputs;
  std::erase_if(moments, [](const Value* input) { return input->constant() != nullptr; });
  const auto isOwn = [&](const Value* input) {
    return isMoment(input) && input->uses == 1 && input->producer == moments[0]->producer &&
           input->shape() == group.output()->shape();
  };
  if (moments.size() != 2 || !std::ranges::all_of(moments, isOwn)) return {};
  Node& measuring = *insideOf(moments[0])->producer;
  if (anchorOf(*moments[0]->producer).choice.impl.empty() || !summarizesChannels(measuring)) return {};
  measuring.attrs["members"] = anchorOf(group).integer("pools");
  if (insideOf(moments[0]) != measuring.output(0)) std::swap(moments[0], moments[1]);
  addOrigins(moments[0]->producer->origins, group.origins);
  return g.wrap(moments);
}

/// Gives `source` the constant as a further input, and returns the parameter for it.
Value* passConstant(Graph& graph, Node& source, Value* constant) {
  const auto placeOf = [&](const Node* node) {
    return std::ranges::find(graph.nodes, node, &std::unique_ptr<Node>::get);
  };
  const auto reader = placeOf(&source), definition = placeOf(constant->producer);
  if (reader < definition) std::rotate(reader, definition, definition + 1);
  ++constant->uses;
  source.inputs.push_back(constant);
  return source.regions[0].addParam(constant->type, constant->name);
}

}  // namespace

void extendMoments(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& group) -> Vals {
    Node* source = soleSourceOf(group);
    if (source == nullptr) return pooledAtSource(g, group);
    const Graph& arithmetic = group.regions[0];
    Graph& body = source->regions[0];
    std::unordered_map<const Value*, Value*> twins;
    for (size_t i = 0; i < group.inputs.size(); ++i) {
      Value* input = group.inputs[i];
      twins[arithmetic.params[i].get()] =
          input->producer == source ? insideOf(input) : passConstant(g.graph(), *source, input);
    }
    for (const auto& member : arithmetic.nodes) {
      Values inputs;
      for (const Value* input : member->inputs) inputs.push_back(twins.at(input));
      twins[member->output()] = body.nodes.emplace_back(clone(*member, inputs))->output();
    }
    body.results.push_back(twins.at(arithmetic.results[0]));
    addOrigins(source->origins, group.origins);
    return {g.wrap(source->outputs.emplace_back(new Value{group.output()->type, source}).get())};
  });
}

}  // namespace kiln::gpu
