// The mean and variance of each channel of a tensor, gathered by the tasks that have its pieces in cache.
//
// Each sample is cut into parts. A part sums its elements' distances from its own first element, and their
// squares, so that a large mean cancels nothing. A last stage combines the parts in F64 and in a fixed order.
// The parts must not depend on the thread count, and then neither does the result.
#pragma once

#include "lib/kernel/kernel.h"

namespace kiln::cpu {

/// For a schedule that is free to choose: enough to balance 64 threads, and few enough to combine in no time.
constexpr int64_t kMostMomentParts = 512;

class MomentGatherer {
 public:
  /// Positions in one sample: `indexAt(at, channel)` for each index `at` of `extents`, which has no extent of
  /// 0.
  struct Piece {
    Shape extents;
    std::function<Exprs(const Exprs& at, Expr channel)> indexAt;
  };

  /// Of the kernel's Ports::moments.
  MomentGatherer(Kernel& kernel, Expr partsPerSample);

  /// Adds a piece to a part, for the channels from `begin`, a whole number of vectors, up to `end`.
  void add(LoopBuilder& code, Expr sample, Expr part, Expr isFirst, const Piece& piece, Expr begin,
           Expr end) const;
  /// Adds the stage that stores the moments.
  void finish() const;

 private:
  enum Field : uint8_t { kCount, kPivot, kSum, kSquares, kFields };

  Expr offsetOf(Expr sample, Expr vector, Expr part, Field field) const;

  Kernel& kernel_;
  const Shape shape_;
  const int lanes_;
  const Expr parts_, vectors_;
  const Buffer sums_;
};

}  // namespace kiln::cpu
