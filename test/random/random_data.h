// Data of the kinds that scans and sensors give, and that plain noise never does.
#pragma once

#include <random>

#include "lib/support/tensor.h"

namespace kiln::test {

enum class Texture : uint8_t {
  Noise,
  Mask,    ///< Boxes of ones among zeros.
  Masked,  ///< Boxes of noise among zeros.
  Flat,    ///< Boxes of one value each, on a background of another.
};

/// F32, of order 1.
Tensor drawData(Texture texture, const Ints& shape, std::mt19937& random);

/// The flat positions of one element, or of a box.
Ints drawPlaces(const Ints& shape, std::mt19937& random);

/// A NaN, an infinity or a no-data value.
double drawOutlier(std::mt19937& random);

/// A copy of `data` with `value` at `places`.
Tensor withValueAt(const Tensor& data, const Ints& places, double value);

}  // namespace kiln::test
