// The inner loop of the GEMM: a tile's sums in registers, and the instructions that add a slice to them.
#pragma once

#include <memory>

#include "backends/gpu/stager.h"

namespace kiln::gpu {

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  virtual void multiply(const Slice& a, const Slice& b) = 0;
  /// Visits this thread's sums, each a few consecutive columns of one row of the tile.
  virtual void forEachResult(const std::function<void(Expr row, Expr column, Expr value)>& visit) const = 0;
};

/// Declares the sums, as zeros.
std::unique_ptr<Multiplier> makeMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling);

}  // namespace kiln::gpu
