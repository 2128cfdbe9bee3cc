// The products of fused Winograd: for each of a warp's points, its tiles times its weights.
//
// The transformed inputs lie in shared memory. No other warp needs a point's weights, so each warp fetches
// its own, with no barrier.
#pragma once

#include <memory>

#include "backends/gpu/schedules/arithmetic.h"
#include "lib/target/launch_cost.h"

namespace kiln::gpu {

struct PointShape {
  /// The tiles of a block, and the values of k that one step takes for each tap.
  static constexpr int64_t kRows = 32, kDepth = 8;

  Arithmetic arithmetic;
  int64_t allPoints, warps, points;  ///< The last are those of one warp.
  int64_t columns, steps;
  /// Each tap finds its inputs `rowsPerTap` rows after those of the one before.
  int64_t taps, rowsPerTap;

  int64_t stagedRows() const { return kRows + (taps - 1) * rowsPerTap; }
  /// At which a warp's stores of its sums meet no bank conflict.
  int64_t pitchOfSums() const { return arithmetic.usesTensorCores() ? columns + 4 : columns; }
  /// The row of sums for the `team`-th `columns` threads. Two teams in one warp get rows in different banks.
  Expr rowToRead(Expr team) const {
    return columns < kWarpSize && arithmetic.usesTensorCores() ? team / 8 * 8 + team % 2 * 4 + team / 2 % 4
                                                               : team;
  }
  /// Tensor cores have one tap's weights on their way through shared memory. FMAs take theirs from the cache.
  int64_t stagedWeights() const {
    return arithmetic.usesTensorCores() ? warps * points * kDepth * columns : 0;
  }
  /// Of one warp in one step.
  BlockWork work() const;
};

class PointProducts {
 public:
  struct Operands {
    /// `point` counts the warp's own. `k` may have lanes.
    std::function<Expr(Expr step, int64_t point, Expr row, Expr k)> input;
    /// `column` has lanes. The step may be past the last.
    std::function<Access(Expr step, int64_t point, Expr tap, Expr k, Expr column)> weight;
  };
  using Visit = std::function<void(int64_t point, Expr row, Expr column, Expr sums)>;

  /// Declares the sums, as zeros.
  static std::unique_ptr<PointProducts> make(LoopBuilder& code, Expr thread, const PointShape& shape,
                                             Operands operands);
  virtual ~PointProducts() = default;

  virtual void addStep(Expr step) = 0;
  /// Visits this thread's sums among `count` rows, which is a multiple of 8.
  virtual void forEachSum(int64_t firstRow, int64_t count, const Visit& visit) const = 0;
};

}  // namespace kiln::gpu
