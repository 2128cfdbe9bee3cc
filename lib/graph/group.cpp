#include "lib/graph/group.h"

#include <algorithm>
#include <unordered_map>

namespace kiln {

const Node& anchorOf(const Node& group) {
  const auto& members = group.regions[0].nodes;
  const auto anchor = std::ranges::find_if(members, [](const auto& member) { return hasLoops(*member); });
  return anchor != members.end() ? **anchor : *members.back();
}

std::vector<const Node*> membersAfter(const Graph& body, const Node& first) {
  std::vector<const Node*> after;
  const auto follows = [&](const Value* input) {
    return input->producer == &first || std::ranges::count(after, input->producer) > 0;
  };
  for (const auto& member : body.nodes) {
    if (std::ranges::any_of(member->inputs, follows)) after.push_back(member.get());
  }
  return after;
}

bool isStatistic(const Graph& body, const Value* result) {
  return result->producedBy("moments") != nullptr || std::ranges::any_of(body.nodes, [&](const auto& member) {
           return member->is("moments") &&
                  std::ranges::count(membersAfter(body, *member), result->producer) > 0;
         });
}

std::optional<size_t> updatedInput(const Node& group) {
  const Node* last = group.is("fused") ? group.regions[0].results[0]->producer : nullptr;
  if (last == nullptr || !last->op->updates) return std::nullopt;
  return positionIn(group.regions[0].params, last->inputs[0]);
}

std::vector<const Node*> expectedPrologue(const Value* operand) {
  std::vector<const Node*> members;
  std::unordered_map<const Value*, int> reads;
  for (std::vector pending = {operand}; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    // What has a reader elsewhere is stored.
    if (value->producer == nullptr || ++reads[value] != value->uses) continue;
    const Pattern pattern = value->producer->op->pattern;
    // The only readers of an anchor's result join its epilogue instead.
    if (pattern == Pattern::Anchor) return {};
    if (pattern != Pattern::Elementwise && pattern != Pattern::Movement) continue;
    members.push_back(value->producer);
    for (const Value* input : value->producer->inputs) {
      // A scale or a bias is loaded once.
      if (2 * typicalValue(input->type.size()) > typicalValue(value->type.size())) pending.push_back(input);
    }
  }
  return members;
}

}  // namespace kiln
