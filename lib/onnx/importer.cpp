// The importer reads the file into plain data (source.h), declares the inputs (model_inputs.h), and walks the
// nodes (scope.h), handing each to its row of the table (op_table.h). It infers every type itself, so stale
// or missing value_info does not matter.
#include "lib/onnx/importer.h"

#include "lib/graph/rewrite.h"
#include "lib/onnx/limits.h"
#include "lib/onnx/model_inputs.h"
#include "lib/onnx/op_table.h"
#include "lib/support/text.h"

namespace kiln {
namespace frontend {
namespace {

void requireSupported(const SourceModel& source) {
  if (const auto opset = source.opsets.find("");
      opset != source.opsets.end() && opset->second > kNewestOpset) {
    fail("the model uses opset {}, but the newest that Kiln knows is {}; export it for that one",
         opset->second, kNewestOpset);
  }
  std::string list;
  for (const auto& [op, nodes] : unsupportedNodes(source)) {
    list += fmt::format("\n  {}: {} '{}'", op, nodes.size() == 1 ? "node" : "nodes", join(nodes, "', '"));
  }
  if (!list.empty()) fail("the model uses ops that are not supported (see docs/operators.md):{}", list);
}

Model importSource(const SourceModel& source, const ImportOptions& options) {
  requireSupported(source);
  if (source.graph.outputs.empty()) fail("the model has no outputs");
  Region region;
  const Items results =
      Scope(source, region).run(source.graph, declareInputs(source.graph, options, region.g));
  Model model;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = model.outputNames.emplace_back(source.graph.outputs[i].name);
    if (!results[i].tensor.defined()) {
      fail("output '{}' is {}, but a module returns only tensors", name,
           results[i].sequence ? "a sequence" : "an empty optional");
    }
    region.graph.results.push_back(results[i].tensor.value());
  }
  model.graph = std::move(region.graph);
  rewrite(model.graph, [](GraphBuilder&, Node&) { return Vals(); });  // Drops the shape arithmetic.
  return model;
}

}  // namespace
}  // namespace frontend

Model importModel(const std::string& path, const ImportOptions& options) {
  const frontend::SourceModel source = frontend::readSource(path);
  return withContext(path, [&] { return frontend::importSource(source, options); });
}

}  // namespace kiln
