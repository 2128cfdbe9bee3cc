#include "lib/onnx/op_table.h"

#include "lib/onnx/ops/families.h"

namespace kiln::frontend {

const std::vector<Family>& onnxFamilies() {
  static const std::vector<Family> families = {
      {"Arithmetic and logic", arithmeticOps()},
      {"Activations", activationOps()},
      {"Constants and generators", generatorOps()},
      {"Shapes", shapeOps()},
      {"Slicing, joining and padding", slicingOps()},
      {"Gather and scatter", indexingOps()},
      {"Reductions", reductionOps()},
      {"Normalization", normalizationOps()},
      {"Matrices", matrixOps()},
      {"Convolution", convolutionOps()},
      {"Pooling", poolingOps()},
      {"Resizing", resizeOps()},
      {"Sampling at computed positions", samplingOps()},
      {"Sorting and selecting", selectionOps()},
      {"Recurrent layers", recurrentOps()},
      {"Attention", attentionOps()},
      {"Quantization", quantizationOps()},
      {"ONNX Runtime's quantized ops", qLinearOps()},
      {"Codes of a few bits", lowBitOps()},
      {"GGUF's blocks", ggufOps()},
      {"Signals", signalOps()},
      {"Random numbers", randomOps()},
      {"Losses", lossOps()},
      {"Control flow", controlFlowOps()},
      {"Sequences and optionals", sequenceOps()},
      {"ONNX Runtime's own ops", microsoftOps()},
      {"ONNX Runtime's transformer ops", microsoftAttentionOps()},
      {"Experimental ops of early opsets", retiredOps()},
  };
  return families;
}

const OnnxOp* findOnnxOp(std::string_view name) {
  static const auto byName = [] {
    std::unordered_map<std::string_view, const OnnxOp*> table;
    for (const Family& family : onnxFamilies()) {
      for (const OnnxOp& op : family.ops) KILN_CHECK(table.emplace(op.name, &op).second);
    }
    return table;
  }();
  const auto found = byName.find(name);
  return found == byName.end() ? nullptr : found->second;
}

std::map<std::string, Names> unsupportedNodes(const SourceModel& model) {
  std::map<std::string, Names> nodes;
  forEachNode(model, [&](const SourceNode& node, const Opsets& opsets) {
    if (model.functionFor(node) != nullptr) return;
    const auto refuse = [&](const std::string& reason) {
      nodes[node.fullOp() + reason].push_back(node.name);
    };
    const OnnxOp* op = findOnnxOp(node.fullOp());
    const auto opset = opsets.find(node.domain);
    if (op == nullptr) return refuse("");
    if (opset == opsets.end()) return refuse(" (the model imports no opset for its domain)");
    if (opset->second < op->since)
      refuse(fmt::format(" (it needs opset {}, not {})", op->since, opset->second));
  });
  return nodes;
}

}  // namespace kiln::frontend
