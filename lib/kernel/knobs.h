// What every backend needs to work out the values of its knobs.
#pragma once

#include <algorithm>

#include "lib/graph/graph.h"

namespace kiln {

inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The rows of a product that estimates plan for. Where their number may vary, a module that usually gets one
/// token still meets a prompt, and a few rows run as well in a plan for many.
inline int64_t plannedRows(Expr rows) {
  constexpr int64_t kMany =
      64;  // Several of the tallest register tile, so that no estimate sees a ragged one.
  return std::max({typicalValue(rows), std::min(rows->range.max, kMany), int64_t{1}});
}

}  // namespace kiln
