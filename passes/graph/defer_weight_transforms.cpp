#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {

void deferWeightTransforms(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    const Tensor* weight = node.is("winograd_weight_transform") ? node.inputs[0]->constant() : nullptr;
    if (weight == nullptr || node.output()->dtype() != DType::F32) return Vals{};
    node.marks.runsAtLoad = true;
    // As when folding, the transform should add no error of its own.
    if (backend.traits.hasDoubles) node.attrs["sums"] = DType::F64;
    // Output channels lie side by side, as they do in the result.
    setConstantLayout(g, node, 0, Layout::firstAxisLast(weight->rank()));
    return Vals{};
  });
}

}  // namespace kiln
