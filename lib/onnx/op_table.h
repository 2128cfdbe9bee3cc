// The table of the ONNX ops that Kiln takes. Each file in ops/ holds one family's rows.
#pragma once

#include "lib/onnx/call.h"

namespace kiln::frontend {

/// A node's outputs, in order. Those that the node does not want may be absent.
struct Outputs {
  Outputs(Val tensor) : items{tensor} {}
  Outputs(const Vals& tensors) : items(tensors.begin(), tensors.end()) {}
  Outputs(Item item) : items{std::move(item)} {}
  Outputs(Items items) : items(std::move(items)) {}
  Items items;
};

struct OnnxOp {
  std::string_view name;  ///< After its domain, unless that is the default one.
  int64_t since;          ///< The first opset that has it.
  std::function<Outputs(Call&)> import;
  std::string_view note;  ///< For the manual.
};
using OnnxOps = std::vector<OnnxOp>;

struct Family {
  std::string_view title;
  OnnxOps ops;
};
const std::vector<Family>& onnxFamilies();

/// Null if there is no such op.
const OnnxOp* findOnnxOp(std::string_view name);

/// For each op that Kiln cannot import, with the reason if it is not plain, the nodes that use it.
std::map<std::string, Names> unsupportedNodes(const SourceModel& model);

}  // namespace kiln::frontend
