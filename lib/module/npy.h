// NumPy's .npy format.
#pragma once

#include <string>
#include <string_view>

#include "lib/support/tensor.h"

namespace kiln {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Takes either order of axes and either byte order.
Tensor parseNpy(std::string_view bytes);

/// `dtype` if NumPy has it, and otherwise a type of NumPy's that holds all its values.
DType numpyTypeFor(DType dtype);
/// What goes before the elements. NumPy must have the tensor's type.
std::string npyHeader(const Tensor& tensor);

}  // namespace kiln
