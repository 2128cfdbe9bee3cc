// Outliers enter at an input, or at an op such as a division. They are looked for once, where they first meet
// a product, and that one all-clear serves all the products after it.
#include <algorithm>

#include "lib/graph/fallback_operands.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "lib/support/error.h"
#include "passes/graph/outlier_flow.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;
using Origin = OutlierFlow::Origin;

// A larger value may overflow in the products after it.
constexpr double kLargestSafe = 1e30;
// In f16 a larger value is infinite. Where no ratio is checked, the products after it need some room too.
constexpr double kLargestHalf = 65504, kRoomInHalves = 8;
// Winograd's error is up to 2e-7 of the largest value in a tile. Up to this ratio between that and ordinary
// values, it stays within 1e-4 of those.
constexpr double kMostRatio = 256;
// No-data values are taken to lie within this factor of the largest.
constexpr double kOutlierSpread = 8;

// To one value, in two steps that both spread over threads.
Val reduceAll(Val x, Reducer reducer) {
  constexpr int64_t kLongRow = 512;
  Ints inner;
  for (int64_t axis = x.rank() - 1; axis >= 0 && typicalValue(product(permuted(x.shape(), inner))) < kLongRow;
       --axis)
    inner.insert(inner.begin(), axis);
  const Val rows = reduce(x, inner, reducer);
  return reshape(rows->type.size() == 1 ? rows : reduce(reshape(rows, {rows->type.size()}), {0}, reducer),
                 {});
}

double largestSafe(Val x, Hazard hazard, const Target& target) {
  if (x.dtype() != DType::F16 && halfType(target) != DType::F16) return kLargestSafe;
  return hazard == Hazard::Outliers ? kLargestHalf : kLargestHalf / kRoomInHalves;
}

// Compares the largest magnitude with the mean of those that are well below it, however few they are. Zeros
// say nothing of the data's scale, so they count only if there is nothing else, and then as ones.
Val isOrdinary(Val x, Hazard hazard, const Target& target) {
  const Val largest = reduceAll(abs(cast(x, DType::F32)), Reducer::Max);
  const Val isSafe = largest < largestSafe(x, hazard, target);
  if (hazard != Hazard::Outliers) return isSafe;
  constexpr double kWeightOfZero = 0x1p-60;
  // Spelled apart from the first pass's, or the two would share one stored tensor.
  const Val size = cast(max(x, -x), DType::F32), least = largest / kMostRatio;
  const Val excess = select(eq(size, 0), (1 - least) * kWeightOfZero, size - least);
  return isSafe & !(reduceAll(select(size * kOutlierSpread < largest, excess, 0), Reducer::Sum) < 0);
}

class Guard {
 public:
  Guard(const Graph& graph, const Backend& backend) : target_(backend.target) {
    const OutlierFlow flow(graph);
    std::unordered_map<const Value*, Hazard> feared;
    const auto fear = [&](const Value* value, Hazard hazard) {
      if (flow.originOf(value) != Origin::None) feared[value] = std::max(feared[value], hazard);
    };
    for (auto at = graph.nodes.rbegin(); at != graph.nodes.rend(); ++at) {
      const Node& node = **at;
      Hazard later = Hazard::None;
      for (const auto& output : node.outputs) later = std::max(later, feared[output.get()]);
      const Hazard own = hazardOf(node, backend);
      const bool guards = own != Hazard::None && flow.originOf(node.inputs[0]) != Origin::None &&
                          flow.isExposed(node.output());
      if (guards) guarded_.insert(&node);
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        const Hazard hazard = guards && i == 0 ? std::max(own, later) : later;
        if (hazard == Hazard::None) continue;
        if (node.op->weight && flow.originOf(node.inputs[i]) == Origin::Fresh) {
          checks_[&node].emplace_back(i, hazard);
        } else {
          fear(node.inputs[i], hazard);
        }
      }
    }
  }

  void visit(GraphBuilder& g, Node& node) {
    for (const auto& [operand, hazard] : checks_[&node]) {
      Value* x = node.inputs[operand];
      if (checked_[x] >= hazard) continue;
      checked_[x] = hazard;
      const Val passes = isOrdinary(g.wrap(x), hazard, target_);
      allClear_ = allClear_ == nullptr ? passes.value() : (passes & g.wrap(allClear_)).value();
    }
    if (!guarded_.contains(&node)) return;
    KILN_CHECK(allClear_ != nullptr);
    setFallbackOperands(node, {allClear_});
  }

 private:
  static Hazard hazardOf(const Node& node, const Backend& backend) {
    if (!node.op->weight || !isFloat(node.output()->dtype())) return Hazard::None;
    const Implementation* impl = backend.implementationOf(node);
    const Hazard own = impl != nullptr ? impl->hazard() : Hazard::None;
    if (node.marks.realTaps.empty()) return own;
    return impl != nullptr && impl->sharesScales() ? Hazard::Outliers : std::max(own, Hazard::NonFinite);
  }

  const Target& target_;
  std::unordered_set<const Node*> guarded_;
  /// The operands to check before each product, and for what.
  std::unordered_map<const Node*, std::vector<std::pair<int, Hazard>>> checks_;
  std::unordered_map<const Value*, Hazard> checked_;
  Value* allClear_ = nullptr;  ///< Of all the checks so far.
};

}  // namespace

void guardProducts(Graph& graph, const Backend& backend) {
  std::unordered_map<const Graph*, Guard> guards;
  forEachGraph(graph, [&](Graph& each) { guards.try_emplace(&each, each, backend); });
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    guards.at(&g.graph()).visit(g, node);
    return Vals();
  });
}

}  // namespace kiln
