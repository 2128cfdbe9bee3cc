// How much a network magnifies the rounding error of each of its layers, from its structure alone.
//
// An activation moves part of a signal into its mean, which the next layer's norm or bias removes, and leaves
// the errors whole. So they grow by a factor with each activated layer of a plain stack (Yang et al.,
// arXiv:1902.08129). Where paths join, each counts by its share of the signal, which keeps residual networks
// and U-Nets tame.
#include <algorithm>
#include <numbers>

#include "lib/graph/rewrite.h"
#include "passes/graph/selection.h"

namespace kiln {
namespace {

// That of a ReLU and a batch norm, with random weights. Trained ones have less.
constexpr double kGainOfLayer = std::numbers::pi / (std::numbers::pi - 1);

using Amounts = std::unordered_map<const Value*, double>;

// Not a weight, nor a statistic that is broadcast.
bool carriesSignal(const Node& node, int operand) {
  const Value* input = node.inputs[operand];
  if (!isFloat(input->dtype()) || behindViews(input)->constant() != nullptr) return false;
  return node.op->pattern != Pattern::Elementwise || input->type.size() == node.output()->type.size();
}

// How many layers' results have been added up in each value.
Amounts energiesIn(const Graph& graph) {
  Amounts energies;
  for (const auto& param : graph.params) energies[param.get()] = 1;
  for (const auto& node : graph.nodes) {
    double energy = 0;
    for (int i = 0; !node->op->weight && i < std::ssize(node->inputs); ++i) {
      const double own = carriesSignal(*node, i) ? energies.at(node->inputs[i]) : 0;
      energy = node->is("add") ? energy + own : std::max(energy, own);
    }
    for (const auto& output : node->outputs) energies[output.get()] = std::max(energy, 1.0);
  }
  return energies;
}

// In the signal, with a norm's statistics taken as given.
bool isLinear(const Node& node) {
  int signals = 0;
  for (int i = 0; i < std::ssize(node.inputs); ++i) signals += carriesSignal(node, i) ? 1 : 0;
  return node.op->pattern == Pattern::View || node.op->pattern == Pattern::Movement || node.is("add") ||
         node.is("sub") || node.is("normalize") || (node.is("mul") && signals == 1);
}

// The values that have passed an activation since the last product.
ValueSet activatedIn(const Graph& graph) {
  ValueSet activated;
  for (const auto& param : graph.params) activated.insert(param.get());
  for (const auto& node : graph.nodes) {
    bool isActivated = !isLinear(*node);
    for (int i = 0; i < std::ssize(node->inputs); ++i)
      isActivated |= carriesSignal(*node, i) && activated.contains(node->inputs[i]);
    for (const auto& output : node->outputs) {
      if (isActivated && !node->op->weight) activated.insert(output.get());
    }
  }
  return activated;
}

}  // namespace

Amounts errorGainsIn(Graph& graph) {
  Amounts gains;
  forEachGraph(graph, [&](Graph& each) {
    const Amounts energies = energiesIn(each);
    const ValueSet activated = activatedIn(each);
    for (const Value* result : each.results) gains[result] = 1;
    for (auto at = each.nodes.rbegin(); at != each.nodes.rend(); ++at) {
      const Node& node = **at;
      double gain = 0, total = 0;
      for (const auto& output : node.outputs) gain = std::max(gain, gains[output.get()]);
      if (node.op->weight && activated.contains(node.inputs[0])) gain *= kGainOfLayer;
      std::vector<double> shares;
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        const Value* input = node.inputs[i];
        total += shares.emplace_back(carriesSignal(node, i) ? energies.at(input) * typical(input->type.size())
                                                            : 0);
      }
      for (size_t i = 0; total > 0 && i < shares.size(); ++i)
        gains[node.inputs[i]] += gain * shares[i] / total;
    }
  });
  return gains;
}

}  // namespace kiln
