#include "lib/debug/model_facts.h"

#include "lib/graph/op.h"
#include "lib/graph/rewrite.h"
#include "lib/onnx/importer.h"
#include "lib/support/error.h"

namespace kiln {

ModelFacts gatherFacts(const std::string& path) {
  ModelFacts facts{summarizeModel(path)};
  Model model;
  try {
    model = importModel(path);
  } catch (const UserError& error) {
    facts.obstacle = error.what();
    return facts;
  }
  forEachGraph(model.graph, [&](const Graph& graph) {
    for (const auto& node : graph.nodes) {
      if (node->is("constant")) facts.weightBytes += node->get<Tensor>("value").byteSize();
      if (node->regions.empty()) facts.flops += flopsOf(*node);
    }
  });
  for (const auto& input : model.graph.params) {
    for (const Expr dim : input->shape()) {
      if (!dim.isConst()) facts.typicalSizes[dim->name] = dim->typical;
    }
  }
  return facts;
}

}  // namespace kiln
