// Cuts a piece out of an ONNX model, as a test folder that any ONNX runtime can run.
#pragma once

#include <map>
#include <string>

#include "lib/support/tensor.h"

namespace kiln {

/// Saves the nodes of the main graph that lead from the `known` tensors to the one called `output`, with
/// their weights, those of `known` that they read, and the reference evaluator's answer.
void saveOnnxCase(const std::string& modelPath, const std::map<std::string, Tensor>& known,
                  const std::string& output, DType outputType, const std::string& folder);

}  // namespace kiln
