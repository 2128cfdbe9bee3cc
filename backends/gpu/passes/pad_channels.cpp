// A texel holds four channels, so a tensor whose channels are no multiple of four gets room for the next one.
// Its shape stays as it is, and kernels mask the lanes past its last channel. Lowering then lifts those
// masks: see passes/plan/texels.cpp.
#include "backends/gpu/passes/passes.h"
#include "lib/graph/rewrite.h"

namespace kiln::gpu {
namespace {

bool needsPadding(const TensorType& type) {
  return type.dtype == DType::F32 && texelAxis(type) >= 0 && type.shape[texelAxis(type)] % kTexelLanes != 0 &&
         type.layout.enclosing.empty();
}

void padTensorsOf(Graph& graph) {
  ValueSet dense(graph.results.begin(), graph.results.end());
  for (const auto& node : graph.nodes) {
    if (!node->is("fused")) dense.insert(node->inputs.begin(), node->inputs.end());
    if (const auto data = updatedInput(*node)) dense.insert({node->inputs[*data], node->output()});
  }
  for (const auto& node : graph.nodes) {
    if (!node->is("fused")) continue;
    Graph& body = node->regions[0];
    for (size_t i = 0; i < node->inputs.size(); ++i) body.params[i]->type = node->inputs[i]->type;
    for (size_t i = 0; i < node->outputs.size(); ++i) {
      TensorType& type = node->outputs[i]->type;
      if (dense.contains(node->outputs[i].get()) || !needsPadding(type)) continue;
      type.layout.enclosing = type.shape;
      type.layout.enclosing[texelAxis(type)] = roundUp(type.shape[texelAxis(type)], kTexelLanes);
      body.results[i]->type = type;
    }
  }
}

}  // namespace

void padChannels(Graph& graph) { forEachGraph(graph, padTensorsOf); }

}  // namespace kiln::gpu
