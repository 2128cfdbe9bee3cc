// Turns an ONNX file into Kiln's graph.
#pragma once

#include <map>
#include <string>

#include "lib/graph/graph.h"

namespace kiln {

/// The sizes that a symbolic dim may take. With `min == max` it is a constant.
struct DimBounds {
  int64_t min, typical, max;
};

struct ImportOptions {
  std::map<std::string, Ints> inputShapes;  ///< By input. Also pins the symbols that the input names.
  std::map<std::string, DimBounds> dims;    ///< By symbol.
  std::map<std::string, Tensor> constants;  ///< Inputs that become constants, and leave the model's inputs.
  std::string
      seedInput;  ///< Unless empty, names one more input, the last: an I64 scalar that seeds the random ops.
  /// Makes random ops with no seed draw the same in every run, so that two runs can be compared.
  bool repeatsDraws = false;
};

/// An input that has an initializer is a constant. Errors start with `path`.
Model importModel(const std::string& path, const ImportOptions& options = {});

}  // namespace kiln
