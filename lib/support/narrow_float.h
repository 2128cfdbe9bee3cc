// The floating-point formats below 32 bits, as data, and their conversions on the host.
#pragma once

#include <cstdint>
#include <optional>

#include "lib/support/dtype.h"

namespace kiln {

struct FloatFormat {
  int exponentBits;
  int mantissaBits;
  int bias;
  uint32_t largest;                  ///< Code of the largest finite value.
  std::optional<uint32_t> infinity;  ///< Code of plus infinity.
  std::optional<uint32_t> nan;       ///< The code that Kiln writes for a NaN.

  uint32_t signBit() const { return 1U << (exponentBits + mantissaBits); }
  /// The FNUZ formats spend the code of minus zero on their only NaN.
  bool hasNegativeZero() const { return nan != signBit(); }
};

/// Describes every narrow float but F8E8M0, which is a bare exponent with no sign and no zero.
FloatFormat floatFormatOf(DType type);

double decodeNarrowFloat(DType type, uint32_t code);

/// Rounds to nearest, ties to even (F8E8M0: ties up). What is too large becomes the largest finite value
/// under `saturate`, and otherwise infinity, or NaN in a format that has no infinity.
uint32_t encodeNarrowFloat(DType type, double value, bool saturate = false);

}  // namespace kiln
