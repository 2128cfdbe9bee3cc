#pragma once

#include <cmath>

#include "lib/target/target.h"

namespace kiln {

/// The relative error of a running f32 sum of random terms, which gathers about 0.3 * sqrt(terms) roundings.
inline double errorOfFloatSum(double terms) { return 0x1p-24 * 0.3 * std::sqrt(terms); }

/// The relative error of a product whose operands are rounded to f16 or bf16. Simulated on normal data.
constexpr double kErrorOfHalves = 2.9e-4, kErrorOfBrainFloats = 2.3e-3;

/// Whether one layer may have this error. Those of layers are independent, so 25 such reach a model's bound.
inline bool isFairShare(double error, Precision precision) { return error <= 0.2 * errorBoundOf(precision); }

}  // namespace kiln
