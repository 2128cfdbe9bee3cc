// The one schedule behind direct convolutions and matrix products:
//
//   out[batch, row, column] = sum over k = (tap, channel) of
//                             left[batch, row, tap, channel] * right[batch, k, column]
//
// A task owns a block of rows and columns. For each block of k it copies its part of the left operand into
// scratch, if that needs padding or a prologue, and runs register tiles over it. The last block of k hands
// each finished tile to the epilogue.
//
// Integers differ only in the instruction, and in that one step of k takes several channels. So do rounded
// floats, whose rows are scaled as they are copied, and whose sums are scaled back: see rounding.h.
//
// Knobs:
//   rows, vectors    the register tile
//   block_tiles      register tiles down a task's block, at most
//   block_panels     panels across it, at most
//   depth            the length of a block of k, at most
//   dot              unless it is f32's, the instruction: see dot_product.h
//   rows_outer       1 keeps a tile's rows in cache while the panels pass; 0 keeps a panel
#pragma once

#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/rounding.h"

namespace kiln::cpu {

/// How an op maps onto the product above.
class Contraction {
 public:
  struct Element {
    Exprs index;
    Expr inside = true;
  };

  virtual ~Contraction() = default;
  virtual Element left(const Exprs& batch, Expr row, const Exprs& tap, Expr channel) const = 0;
  /// Packed, `column` counts within the panel. Otherwise there is one panel of all columns.
  virtual Exprs right(const Exprs& batch, Expr panel, Expr k, Expr column) const = 0;
  virtual Exprs output(const Exprs& batch, Expr row, Expr column) const = 0;

  /// The steps of k for each tap.
  Expr steps(const DotProduct& dot) const {
    return leftIsBytes || operand ? ceilDiv(channels, dot.channels()) * dot.tiles.steps : channels;
  }
  /// `weight` with zeros along `axis`, for the channels that fill those steps.
  Val padded(Val weight, int axis, const DotProduct& dot) const;
  /// A row's largest square is bounded by nothing finer than their sum, so it can use only 15 bits.
  Rounding rounding() const { return {operand.value(), channels.value() * elementCount(taps), 0.5}; }

  Shape batch;
  Expr rows, columns, channels;
  Ints taps;
  bool leftIsBytes = false;      ///< Which are always copied, to become the instruction's operands.
  std::optional<DType> operand;  ///< What floats are rounded to, if they are. They too are always copied.
  bool leftIsPadded = false;
  bool mayUseTiles = true;  ///< Which takes a copy of the left operand.
  bool rightIsPacked = true;
};

/// The part of an Implementation that convolutions and matrix products share.
class ContractionImplementation : public Implementation {
 public:
  ContractionImplementation(std::string name, OpName op, std::optional<DType> operand = {})
      : Implementation(std::move(name), op), operand_(operand) {}

  std::vector<Config> configs(const Node& node, const Target& target) const override;
  double seconds(const Node& node, const Config& config, const Target& target) const override;
  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const override;
  std::string variant(const Config& config) const override;
  double arithmeticShare(const Node& node, const Target& target) const override;
  bool roundsOperands(const Node&) const override { return operand_.has_value(); }
  bool sharesScales() const override { return operand_.has_value(); }
  void schedule(Kernel& kernel) const override;

 protected:
  /// Of the node before or after `alter`. With `bySample`, no row tile may span two samples of a conv's
  /// batch, which is then the first axis of `batch`.
  virtual std::unique_ptr<Contraction> contractionOf(const Node& node, bool bySample = false) const = 0;
  /// Why the node's floats cannot be computed, rounded or not.
  std::string refuseArithmetic(const Node& node, const Target& target) const;

  const std::optional<DType> operand_;  ///< See Contraction::operand.
};

}  // namespace kiln::cpu
