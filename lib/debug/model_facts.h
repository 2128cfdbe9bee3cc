// What `kiln inspect` says of an ONNX file.
#pragma once

#include "lib/onnx/summary.h"

namespace kiln {

struct ModelFacts {
  ModelSummary summary;
  /// Why the model does not import. If it is set, the figures below are not.
  std::string obstacle;
  int64_t weightBytes = 0;
  double flops = 0;
  std::map<std::string, int64_t> typicalSizes;  ///< The symbols' values that `flops` assumes.
};

ModelFacts gatherFacts(const std::string& path);

}  // namespace kiln
