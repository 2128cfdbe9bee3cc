#include "passes/plan/updates_in_place.h"

#include <algorithm>
#include <unordered_set>

#include "lib/graph/group.h"

namespace kiln {
namespace {

// Whether each element of the data is read, if at all, only for the element of the patch that replaces it.
bool readsOnlyWhatItReplaces(const Graph& body) {
  const Node& overlay = *body.results[0]->producer;
  const Value *data = overlay.inputs[0], *patch = overlay.inputs[1];
  std::unordered_set<const Value*> derived = {data};
  for (const auto& member : body.nodes) {
    const auto isDerived = [&](const Value* input) { return derived.contains(input); };
    if (member.get() == &overlay || std::ranges::none_of(member->inputs, isDerived)) continue;
    const bool isTheBox = member->is("slice") && member->attr("starts") == overlay.attr("starts") &&
                          member->get<Exprs>("steps") == Exprs(data->rank(), 1);
    const bool keepsPlaces =
        std::ranges::count(member->inputs, data) > 0 ? isTheBox : member->op->pattern == Pattern::Elementwise;
    if (!keepsPlaces || member->output()->shape() != patch->shape()) return false;
    derived.insert(member->output());
  }
  return true;
}

bool isLastReadBy(const Graph& graph, const Node& reader, const Value* value) {
  int64_t reads = std::ranges::count(graph.results, value);
  for (size_t i = positionIn(graph.nodes, &reader); i < graph.nodes.size(); ++i)
    reads += std::ranges::count(graph.nodes[i]->inputs, value);
  return reads == 1;
}

const Value* updatedBy(const Node& node, int output) {
  if (node.is("loop")) return isCarriedInPlace(node, output) ? node.inputs[output] : nullptr;
  const std::optional<size_t> data = updatedInput(node);
  return data && readsOnlyWhatItReplaces(node.regions[0]) ? node.inputs[*data] : nullptr;
}

}  // namespace

bool isCarriedInPlace(const Node& loop, int carried) {
  if (carried >= loop.integer("carried") || loop.inputs[carried]->shape() != loop.output(carried)->shape())
    return false;
  const Graph& body = loop.regions[0];
  const Value* value = body.results[carried];
  while (value != nullptr && value->producer != nullptr) value = updatedInPlace(body, value);
  return value == body.params[carried].get();
}

const Value* updatedInPlace(const Graph& graph, const Value* value) {
  const Node& node = *value->producer;
  const Value* earlier = updatedBy(node, static_cast<int>(positionIn(node.outputs, value)));
  return earlier != nullptr && isLastReadBy(graph, node, earlier) ? earlier : nullptr;
}

}  // namespace kiln
