// The .pb files of ONNX's test cases.
#pragma once

#include <string>

#include "lib/support/tensor.h"

namespace kiln {

/// Reads a file that holds one TensorProto.
Tensor readTensorProto(const std::string& path);

}  // namespace kiln
