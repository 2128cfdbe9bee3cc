#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

constexpr int64_t kLongRow = 512;

// The reduced axis that the second step takes, if the node is worth splitting.
std::optional<int64_t> outerAxis(const Node& node) {
  const Value* x = node.inputs[0];
  Ints axes = node.get<Ints>("axes");
  std::erase_if(axes, [&](int64_t axis) { return x->shape()[axis] == 1; });
  if (axes.size() < 2 || typicalValue(product(permuted(x->shape(), axes))) < kLongRow) return std::nullopt;
  return axes[0];
}

Ints without(Ints axes, int64_t axis) {
  std::erase(axes, axis);
  return axes;
}

// The variance of the whole is the mean of the slices' variances plus the variance of their means.
Vals splitMoments(Val x, const Ints& inner, int64_t outer) {
  const auto [means, variances] = moments(x, inner);
  const auto [center, spread] = moments(means, {outer});
  return {center, mean(variances, {outer}) + spread};
}

}  // namespace

void splitLongRows(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) -> Vals {
    const bool sums = node.is("reduce") && !isNarrowFloat(node.output()->dtype());
    const auto outer =
        (sums || node.is("moments")) && node.choice.impl.empty() ? outerAxis(node) : std::nullopt;
    if (!outer) return {};
    const Val x = g.wrap(node.inputs[0]);
    const Ints inner = without(node.get<Ints>("axes"), *outer);
    if (!sums) return splitMoments(x, inner, *outer);
    return {reduce(reduce(x, inner, reducerOf(node)), {*outer}, reducerOf(node))};
  });
}

}  // namespace kiln
