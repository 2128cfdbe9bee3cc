// What `kiln compile --window` and its companions ask for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln {

struct WindowOptions {
  /// The package whose windows, weights and defaults are followed.
  enum class Package : uint8_t { NnUnet, Monai };
  enum class Blend : uint8_t { Gaussian, Constant };

  Package package = Package::NnUnet;
  std::optional<double> overlap;
  std::optional<Blend> blend;
  Ints mirroredAxes;                  ///< Counted among the spatial axes.
  std::vector<std::string> ensemble;  ///< The ONNX files of the other networks.
  bool argmax = false;
};

}  // namespace kiln
