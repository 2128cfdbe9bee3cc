// Moves the `moments` of a stored tensor into the kernel that stores it, which still has it in cache.
#include <algorithm>

#include "lib/graph/fallback_operands.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// The `moments` node of a group that only measures each channel of its input, or null.
const Node* channelMomentsIn(const Node& group) {
  if (!group.is("fused") || group.regions[0].nodes.size() != 1 || group.inputs.size() != 1) return nullptr;
  const Node& node = *group.regions[0].nodes[0];
  return node.is("moments") && summarizesChannels(node) ? &node : nullptr;
}

bool canGather(const Node& group, const Backend& backend) {
  if (!group.is("fused") || group.outputs.size() != 1 || group.output()->dtype() != DType::F32) return false;
  const Node& anchor = anchorOf(group);
  const Implementation* impl = backend.implementationOf(anchor);
  const bool keepsPlaces =
      std::ranges::none_of(membersAfter(group.regions[0], anchor),
                           [](const Node* member) { return member->op->pattern == Pattern::View; });
  return impl != nullptr && !isGuarded(anchor) && impl->gathersMoments(anchor) && keepsPlaces &&
         anchor.output()->shape() == group.output()->shape();
}

}  // namespace

void gatherMoments(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    const Node* moments = channelMomentsIn(node);
    Node* producer = moments != nullptr ? node.inputs[0]->producer : nullptr;
    Vals statistics;
    if (producer == nullptr || !canGather(*producer, backend)) return statistics;
    Graph& body = producer->regions[0];
    Node& moved = *body.nodes.emplace_back(clone(*moments, body.results));
    moved.choice = {};
    producer->origins.insert(producer->origins.end(), node.origins.begin(), node.origins.end());
    for (const auto& output : moved.outputs) {
      body.results.push_back(output.get());
      statistics.push_back(g.wrap(producer->outputs.emplace_back(new Value{output->type, producer}).get()));
    }
    return statistics;
  });
}

}  // namespace kiln
