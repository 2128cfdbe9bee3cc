// Fast arithmetic adds a little noise to each result: 1e-7 in place of an exact zero, or a difference between
// the results of equal neighbourhoods. An op that is not continuous turns that into another answer. So a
// demand for exactness flows backward from each such op, as `OpDef::response` names them, to all that feeds
// it.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "lib/graph/rewrite.h"
#include "passes/graph/divisors.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

enum class Demand : uint8_t {
  None,
  /// Exactness where a whole vector may be zero. Adding a bias rules that out.
  UnlessBiased,
  Exact,
};

bool readsAny(const Node& node, const ValueSet& values) {
  return std::ranges::any_of(node.inputs, [&](const Value* input) { return values.contains(input); });
}

bool addsBias(const Node& node) {
  return node.is("add") && std::ranges::any_of(node.inputs, [](const Value* input) {
           const Tensor* bias = input->constant();
           for (int64_t i = 0; bias != nullptr && bias->size() > 1 && i < bias->size(); ++i) {
             if (bias->getDouble(i) != 0) return true;
           }
           return false;
         });
}

/// The results of rankings that pick among a network's classes and go to no further product. Only classes
/// that are as likely as each other can change places. Along other axes, a flat region is all ties.
class ClosingRankings {
 public:
  explicit ClosingRankings(Graph& graph)
      : beforeProducts_(collectBackward(graph, [](const Node& node, bool leadsOn) {
          return node.op->weight || leadsOn ? node.inputs : Values{};
        })) {
    forEachGraph(graph, [&](Graph& each) {
      for (const auto& node : each.nodes) {
        if (!node->op->weight) continue;
        const Shape& shape = node->output()->shape();
        node->attrs.contains("groups") ? channelCounts_.insert(shape[1]) : columnCounts_.insert(shape.back());
      }
    });
  }

  bool contains(const Node& ranking) const {
    const int64_t axis =
        ranking.attrs.contains("axes") ? ranking.get<Ints>("axes")[0] : ranking.integer("axis");
    return !beforeProducts_.contains(ranking.output()) && isClassAxis(ranking.inputs[0], axis);
  }

 private:
  bool isClassAxis(const Value* scores, int64_t axis) const {
    while (const Node* node = scores->producer) {
      if (node->is("transpose")) axis = node->get<Ints>("perm")[axis];
      const auto source = std::ranges::find_if(node->inputs, [&](const Value* input) {
        return node->is("transpose") || input->shape() == scores->shape();
      });
      if (node->op->weight || source == node->inputs.end()) break;
      scores = *source;
    }
    const Expr classes = scores->shape()[axis];
    return (axis <= 1 && channelCounts_.contains(classes)) ||
           (axis + 1 == scores->rank() && columnCounts_.contains(classes));
  }

  std::unordered_set<Expr> channelCounts_, columnCounts_;  ///< Of the convs' results, and of the matmuls'.
  ValueSet beforeProducts_;
};

class Demands {
 public:
  explicit Demands(Graph& graph) : closing_(graph) {
    forEachGraph(graph, [&](Graph& each) {
      for (const auto& param : each.params) fromInputs_.insert(param.get());
      for (const auto& node : each.nodes) {
        for (const auto& output : node->outputs) {
          if (readsAny(*node, fromInputs_) || !node->regions.empty()) fromInputs_.insert(output.get());
        }
      }
    });
    visit(graph);
  }

  Demand of(const Value* value) const {
    const auto found = demands_.find(value);
    return found == demands_.end() ? Demand::None : found->second;
  }

 private:
  /// Returns whether that is more than before.
  bool raise(const Value* value, Demand demand) {
    if (demand <= of(value)) return false;
    demands_[value] = demand;
    return true;
  }

  void visit(const Graph& graph) {
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node)
      (*node)->regions.empty() ? visit(**node) : visitControl(**node);
  }

  void visit(const Node& node) {
    Demand passed = Demand::None;
    for (const auto& output : node.outputs) passed = std::max(passed, of(output.get()));
    // The spread of a whole image is not lost in the noise of its largest value.
    if (passed == Demand::UnlessBiased && (addsBias(node) || measuresImage(node))) passed = Demand::None;
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      raise(node.inputs[i], std::max({passed, ownDemand(node, i), demandOfQuotient(node, i)}));
  }

  static bool measuresImage(const Node& node) {
    return node.is("moments") && node.get<Ints>("axes").size() > 1;
  }

  void visitControl(const Node& node) {
    const int64_t carried = node.is("loop") ? node.integer("carried") : 0;
    for (const Graph& region : node.regions) {
      for (size_t i = 0; i < node.outputs.size(); ++i) raise(region.results[i], of(node.outputs[i].get()));
      for (bool changed = true; changed;) {
        visit(region);
        changed = false;
        for (int64_t i = 0; i < carried; ++i) changed |= raise(region.results[i], of(region.params[i].get()));
      }
      const size_t own = node.inputs.size() - region.params.size();
      for (size_t i = 0; i < region.params.size(); ++i)
        raise(node.inputs[own + i], of(region.params[i].get()));
    }
    for (int i = 0; i < carried; ++i) raise(node.inputs[i], of(node.output(i)));
  }

  Demand ownDemand(const Node& node, int operand) const {
    switch (responseOf(node, operand)) {
      case Response::Smooth:
      case Response::Magnifies: return Demand::None;
      case Response::Ranks: return closing_.contains(node) ? Demand::None : Demand::Exact;
      case Response::Pole: return demandAtPole(node.inputs[operand]);
      default: return Demand::Exact;
    }
  }

  Demand demandAtPole(const Value* operand) const {
    if (!fromInputs_.contains(operand)) return Demand::None;
    const NearZero nearness = nearnessToZero(operand);
    return nearness == NearZero::Never      ? Demand::None
           : nearness == NearZero::AsLength ? Demand::UnlessBiased
                                            : Demand::Exact;
  }

  // A divisor that is next to zero in some places also magnifies the noise of what it divides there.
  Demand demandOfQuotient(const Node& node, int operand) const {
    const Node* division = node.is("mul") ? node.inputs[1 - operand]->producedBy("div") : nullptr;
    if (node.is("div") && operand == 0) division = &node;
    if (division == nullptr || node.marks.isNormScaling || responseOf(*division, 1) != Response::Pole)
      return Demand::None;
    const Shape& shape = division->inputs[1]->shape();
    const bool variesByPlace = shape.size() > 2 && product({shape.begin() + 2, shape.end()}) != 1;
    return variesByPlace ? demandAtPole(division->inputs[1]) : Demand::None;
  }

  const ClosingRankings closing_;
  ValueSet fromInputs_;
  std::unordered_map<const Value*, Demand> demands_;
};

}  // namespace

void markExact(Graph& graph) {
  const Demands demands(graph);
  forEachGraph(graph, [&](Graph& each) {
    for (const auto& node : each.nodes) {
      const auto isDemanded = [&](const auto& output) {
        const Demand demand = demands.of(output.get());
        return isFloat(output->dtype()) &&
               (demand == Demand::Exact || (demand != Demand::None && node->op->weight));
      };
      const bool computes = node->op->pattern == Pattern::Elementwise || hasLoops(*node);
      if (computes && std::ranges::any_of(node->outputs, isDemanded)) node->marks.isExact = true;
    }
  });
}

}  // namespace kiln
