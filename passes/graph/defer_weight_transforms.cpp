// A Winograd weight transform is a product by one small matrix. Written so, on a weight that is only packed,
// it is quick enough to run when a context is created, and the module need not hold its result.
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// [points, taps of the transformed axes]: the Kronecker product of the axes' matrices.
Tensor weightMatrix(const WinogradTiling& tiling, DType dtype) {
  Matrix whole = {{1}};
  for (const WinogradAxis& axis : tiling.axes) {
    if (!axis.isTransformed()) continue;
    Matrix larger;
    for (const auto& outer : whole) {
      for (const auto& inner : axis.matrices(dtype).weight) {
        std::vector<double>& row = larger.emplace_back();
        for (const double a : outer) {
          for (const double b : inner) row.push_back(a * b);
        }
      }
    }
    whole = std::move(larger);
  }
  std::vector<double> values;
  for (const auto& row : whole) values.insert(values.end(), row.begin(), row.end());
  return Tensor::ofDoubles(dtype, {std::ssize(whole), std::ssize(whole[0])}, values);
}

// [panels, taps of the transformed axes, the other taps * channels * panel]
Val packed(Val weight, const WinogradTiling& tiling, int64_t panel) {
  using namespace ops;
  const Val panels = packConvWeight(weight, 1, panel);
  Shape split = {panels.dim(1)};
  Ints order = {0}, others;
  int64_t summed = 1;
  for (const WinogradAxis& axis : tiling.axes) {
    (axis.isTransformed() ? order : others).push_back(std::ssize(split));
    split.emplace_back(axis.filter);
    summed *= axis.filter / axis.taps();
  }
  others.push_back(std::ssize(split));
  split.push_back(weight.dim(1) * panel);
  return reshape(transpose(reshape(panels, split), joined(order, others)),
                 {split[0], summed, panels->type.size() / (split[0] * summed)});
}

}  // namespace

void deferWeightTransforms(Graph& graph, const Backend& backend) {
  // As when folding, the transform should add no error of its own.
  const DType wide = backend.traits.hasDoubles ? DType::F64 : DType::F32;
  rewrite(graph, [&](GraphBuilder& g, Node& node) -> Vals {
    if (!node.is("winograd_weight_transform") || node.inputs[0]->constant() == nullptr ||
        node.output()->dtype() != DType::F32)
      return {};
    const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
    const Val stored = packed(g.wrap(node.inputs[0]), tiling, node.integer("panel"));
    const Val weight = g.add("cast", {stored}, {{"to", wide}, {"saturate", int64_t{0}}});
    weight->producer->marks.runsAtLoad = true;
    const Val points = ops::matmul(g.constant(weightMatrix(tiling, wide)), weight);
    return {ops::copy(ops::reshape(ops::cast(points, DType::F32), node.output()->shape()))};
  });
}

}  // namespace kiln
