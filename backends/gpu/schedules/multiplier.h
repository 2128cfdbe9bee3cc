// The inner loop of the GEMM: a tile's sums in registers, and the instructions that add a slice to them.
#pragma once

#include <memory>

#include "backends/gpu/schedules/stager.h"

namespace kiln::gpu {

class Multiplier {
 public:
  virtual ~Multiplier() = default;

  struct Term {
    Slice a, b;
  };
  /// Adds the products. Rows of A that several terms share are loaded once.
  virtual void multiply(const std::vector<Term>& terms) = 0;
  /// After the last slice, adds up the warps that share a sum. Returns whether this thread has results.
  virtual Expr joinWarps() { return true; }
  /// Visits this thread's sums, each a few consecutive columns of one row of the tile.
  virtual void forEachResult(const std::function<void(Expr row, Expr column, Expr value)>& visit) const = 0;
};

/// A thread's rows, and its groups of four columns, are interleaved with the other threads' (virtual
/// threads). So a warp reads B in one contiguous run, reads A by broadcast, and stores whole lines of C.
class FmaMultiplier : public Multiplier {
 public:
  FmaMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling);

  void multiply(const std::vector<Term>& terms) override {
    for (const auto& [a, b] : terms) multiply(a, b);
  }
  void multiply(const Slice& a, const Slice& b);
  void forEachResult(const std::function<void(Expr, Expr, Expr)>& visit) const override;

  const Exprs& rows() const { return rows_; }
  /// Takes a factor for each of `rows()`.
  void scaleRows(const Exprs& factors);

 private:
  Expr multiplyAdd(Expr left, Expr right, Expr sums);

  LoopBuilder& code_;
  Arithmetic arithmetic_;
  int64_t depth_;
  std::vector<std::vector<Register>> sums_;
  Exprs rows_, columns_;
};

/// Declares the sums, as zeros.
std::unique_ptr<Multiplier> makeMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling);

}  // namespace kiln::gpu
