#include "lib/onnx/tied_dims.h"

#include <algorithm>

namespace kiln::frontend {
namespace {

class Ties {
 public:
  void addGuardsOf(const Graph& graph) {
    for (const auto& node : graph.nodes) {
      for (const Graph& region : node->regions) addGuardsOf(region);
      if (node->is("guard")) addCondition(node->get<Expr>("condition"));
    }
  }

  Expr rootOf(Expr symbol) {
    for (auto next = parents_.find(symbol); next != parents_.end(); next = parents_.find(symbol))
      symbol = next->second;
    return symbol;
  }

 private:
  using Symbols = std::set<uint32_t>;

  // What is on both sides of an equation, as the batch is in a reshape, says nothing about the rest.
  void addCondition(Expr condition) {
    if (condition->op == Op::And || condition->op == Op::Or) {
      for (const Expr part : condition->args) addCondition(part);
    }
    if (condition->op != Op::Eq) return;
    const Symbols left = symbolsIn(condition->args[0]), right = symbolsIn(condition->args[1]);
    std::vector<uint32_t> tied;
    std::ranges::set_symmetric_difference(left, right, std::back_inserter(tied));
    for (const uint32_t id : tied) {
      const Expr first = rootOf(byId_.at(tied[0])), other = rootOf(byId_.at(id));
      if (first != other) parents_[other] = first;
    }
  }

  Symbols symbolsIn(Expr size) {
    Symbols all;
    for (const Expr symbol : variablesOf(size)) {
      if (!symbol->definition.defined()) {
        all.insert(byId_.emplace(symbol->id, symbol).first->first);
        continue;
      }
      if (!behind_.contains(symbol)) behind_.emplace(symbol, symbolsIn(symbol->definition));
      all.insert(behind_.at(symbol).begin(), behind_.at(symbol).end());
    }
    return all;
  }

  std::unordered_map<Expr, Expr> parents_;
  std::unordered_map<uint32_t, Expr> byId_;
  std::unordered_map<Expr, Symbols> behind_;  ///< Of each abbreviation.
};

}  // namespace

DimGroups mergeTiedDims(DimGroups groups, const Graph& graph) {
  Ties ties;
  ties.addGuardsOf(graph);
  std::unordered_map<Expr, size_t> numbers;
  for (const auto& input : graph.params) {
    for (size_t axis = 0; axis < input->shape().size(); ++axis) {
      const auto group = groups.find({input->name, axis});
      if (group != groups.end())
        group->second = numbers.try_emplace(ties.rootOf(input->shape()[axis]), group->second).first->second;
    }
  }
  return groups;
}

}  // namespace kiln::frontend
