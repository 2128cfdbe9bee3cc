// A task's copy of a contraction's left operand, for one block of k: after the prologue and the padding, and
// in the type that the instruction takes.
#pragma once

#include "backends/cpu/schedules/contraction.h"

namespace kiln::cpu {

/// A block of k: a chunk of the taps and a chunk of the channels. Only one of the two is ever cut.
struct DepthBlock {
  Expr firstTap, taps;
  Expr firstChannel, channels;  ///< Counted in steps of k.

  Expr steps() const { return taps * channels; }
};

class LeftRows {
 public:
  /// Allocates scratch for `rows` rows of `steps` steps, of the matrix at `batch`.
  LeftRows(Kernel& kernel, LoopBuilder& code, const Contraction& problem, Exprs batch, Expr rows, Expr steps);

  void copy(const DepthBlock& depth, Expr firstRow, Expr rows);
  /// These count rows from the last `firstRow`.
  Expr load(Expr row, Expr k) const {
    return code_.load(rows_, (row * stride_ + k) * dot_.depth + laneIndex(dot_.depth));
  }
  Expr roundingStep(Expr row) const { return code_.load(rowSteps_, row); }

 private:
  /// Takes a vector of a row, with its place in the block of k and in the left operand.
  using RowSink = std::function<void(Expr k, Expr value, const Exprs& index, Expr mask)>;

  void roundRow(const DepthBlock& depth, Expr row, Expr local);
  void readRow(const DepthBlock& depth, Expr row, int lanes, const RowSink& sink);
  Expr loadInput(const Exprs& index, bool inside, Expr mask);

  Ports& ports_;
  LoopBuilder& code_;
  const Contraction& problem_;
  const Exprs batch_;
  const TileShape tile_;
  const DotProduct& dot_;
  const Expr stride_;
  Buffer rows_, unrounded_, rowSteps_;
};

}  // namespace kiln::cpu
