#include "lib/onnx/summary.h"

#include "lib/onnx/model_inputs.h"
#include "lib/onnx/op_table.h"

namespace kiln {

ModelSummary summarizeModel(const std::string& path) {
  const frontend::SourceModel source = frontend::readSource(path);
  ModelSummary summary{.producer = source.producer,
                       .symbols = symbolsOf(source.graph),
                       .unsupported = unsupportedNodes(source),
                       .externalFiles = {source.externalFiles.begin(), source.externalFiles.end()}};
  for (const auto& [domain, version] : source.opsets)
    summary.opsets[domain.empty() ? "ai.onnx" : domain] = version;
  for (const frontend::SourceValue& input : source.graph.inputs) {
    if (!source.graph.initializers.contains(input.name))
      summary.inputs.push_back({input.name, describeType(input)});
  }
  for (const frontend::SourceValue& output : source.graph.outputs)
    summary.outputs.push_back({output.name, describeType(output)});
  forEachNode(source, [&](const frontend::SourceNode& node, const frontend::Opsets&) {
    ++summary.opCounts[node.fullOp()];
  });
  return summary;
}

}  // namespace kiln
