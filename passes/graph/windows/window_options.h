// What `kiln compile --window` and its companions ask for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "passes/graph/windows/scan_options.h"

namespace kiln {

struct WindowOptions {
  /// The package whose windows, weights and defaults are followed.
  enum class Package : uint8_t { NnUnet, Monai };
  enum class Blend : uint8_t { Gaussian, Constant };
  /// What fills a window along an axis of the volume that is shorter than it.
  enum class Padding : uint8_t { Constant, Reflect, Replicate, Circular };

  Package package = Package::NnUnet;
  std::optional<double> overlap;
  std::optional<Blend> blend;
  Ints mirroredAxes;                  ///< Counted among the spatial axes.
  std::vector<std::string> ensemble;  ///< The ONNX files of the other networks.
  bool argmax = false;
  Padding padding = Padding::Constant;
  double paddingValue = 0;
  std::optional<ScanOptions> scan;
};

}  // namespace kiln
