#pragma once

#include <cmath>

namespace kiln {

/// The relative error of a running f32 sum of random terms, which gathers about 0.3 * sqrt(terms) roundings.
inline double errorOfFloatSum(double terms) { return 0x1p-24 * 0.3 * std::sqrt(terms); }

}  // namespace kiln
