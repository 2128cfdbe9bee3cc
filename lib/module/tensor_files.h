// Tensors in the files that users have: .npy, .npz and ONNX's .pb.
#pragma once

#include <string>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Tells the format by the contents. Of an .npz, takes the array called `name`, or else its only one.
Tensor readTensorFile(const std::string& path, const std::string& name = "");
/// The arrays that have one of `names`, which must be one at least; or with no names, all.
std::vector<NamedTensor> readNpz(const std::string& path, const std::vector<std::string>& names = {});

/// These widen the types that NumPy lacks.
void writeNpy(const std::string& path, const Tensor& tensor);
void writeNpz(const std::string& path, const std::vector<NamedTensor>& tensors);

/// Undoes that widening: converts `tensor` to `dtype` only if it has NumPy's stand-in for that type.
Tensor narrowedTo(DType dtype, const Tensor& tensor);

}  // namespace kiln
