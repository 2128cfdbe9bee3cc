// What every backend needs to work out the values of its knobs.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace kiln
