// What `kiln compile --scan` asks for: the steps between a scan and its network, and back to labels.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln {

/// A channel becomes (clamp(x, low, high) - shift) / scale.
struct Normalization {
  /// Where the shift and the scale come from.
  enum class Source : uint8_t {
    Given,
    ZScore,        ///< The cropped scan's mean and deviation.
    MaskedZScore,  ///< Those within the outline of what is not zero. The rest stays zero.
    MinMax,        ///< Its least value and its span.
  };

  Source source = Source::Given;
  double low = -INFINITY, high = INFINITY, shift = 0, scale = 1;
};

struct Resampling {
  /// When the axis of the largest spacing takes its nearest slice, and each slice is resampled alone.
  enum class ThickSlices : uint8_t { Never, ByRatio, Always };

  int order = 1;  ///< 0: the nearest voxel. 1: linear. 3: an interpolating cubic B-spline.
  ThickSlices thickSlices = ThickSlices::ByRatio;
  double ratio = 3;  ///< Of the largest spacing to the smallest, above which slices are thick.
  /// Rounding in this type decides between two voxels that are equally near: F64 in SciPy, F32 in PyTorch.
  DType positionType = DType::F64;
};

struct ScanOptions {
  /// The network's axis i is the scan's axis transpose[i]. A 2-D network takes slices across its axis 0.
  Ints transpose = {0, 1, 2};
  bool crop = true;
  std::vector<Normalization> channels;
  /// What the network was trained on, for each axis of its window. Empty: the scan is not resampled.
  std::vector<double> spacing;
  Resampling toNetwork{.order = 3}, toScan;
  /// The label that each output channel writes where its logit is positive. Empty: the largest logit wins.
  Ints regions;
};

}  // namespace kiln
