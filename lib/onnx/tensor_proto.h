// Decoding ONNX's tensors. Only the files that read Protobuf messages include this.
#pragma once

#include <onnx/onnx_pb.h>

#include "lib/onnx/external_data.h"
#include "lib/support/tensor.h"

namespace kiln::frontend {

std::optional<ExternalData> externalDataOf(const onnx::TensorProto& proto);

/// `path` is the file that holds the message. The size of the data is checked before anything is allocated.
Tensor decodeTensor(const onnx::TensorProto& proto, const std::string& path);
Tensor decodeTensor(const onnx::SparseTensorProto& proto, const std::string& path);

}  // namespace kiln::frontend
