// What is known of an operand at which an op has a pole: a divisor, or that of a root or a logarithm.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

enum class NearZero : uint8_t {
  Never,
  /// It is the length of some vectors, as in a norm with next to no epsilon. It vanishes only with all of
  /// their elements.
  AsLength,
  Maybe,
};

NearZero nearnessToZero(const Value* operand);

}  // namespace kiln
