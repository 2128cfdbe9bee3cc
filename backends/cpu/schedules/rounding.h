// Products of floats whose operands are rounded to 16 bits, as --precision allows.
//
// Each row of the left operand and each column of the weights is divided by a step of its own, chosen so that
// its length as a vector is at most a fixed number. By Cauchy-Schwarz no sum of integers can then overflow,
// and no half either, whatever the data: there is nothing to calibrate. Rows find their steps as they run.
//
// First each input channel is multiplied by a gain, the length of the weights that it meets, and those are
// divided by it. A row's length is then about that of its results. So the error is small beside the results
// even where a few channels are far larger than the rest, or hardly used.
#pragma once

#include "backends/cpu/dot_product.h"
#include "lib/kernel/implementation.h"

namespace kiln::cpu {

/// The inputs of a rounded product, after the left operand and the weight.
constexpr int kGainsInput = 2, kColumnStepsInput = 3;

class Rounding {
 public:
  /// For sums of `depth` terms. `slack` is by how much a row's length may be overestimated, beside a
  /// column's: the looser side gets more of the 31 bits.
  Rounding(DType operand, int64_t depth, double slack);

  /// The relative error of a direct product.
  double error() const;
  /// Empty if the product's error, times the `growth` that transforms cause, is within one layer's share of
  /// the target's bound.
  std::string refuseUnlessAccurate(const Target& target, double growth = 1) const;

  /// The step of a row, from bounds on the sum of its squares and on the largest of them.
  Expr rowStep(Expr sumOfSquares, Expr largestSquare) const;
  /// `x * factor` as an operand, where the factor undoes the step.
  Expr rounded(Expr x, Expr factor) const;

  struct Columns {
    Val operands;  ///< As `interleaveRows` leaves them.
    Val steps;     ///< [..., 1, panel]
  };
  /// Of F32 panels, [..., depth, panel].
  Columns roundColumns(Val panels, int sideBySide) const;

 private:
  DType operand_;
  double depth_, slack_, rowLength_, columnLength_;
};

struct EvenWeight {
  Val weight, gains;
};
/// `weight` with unit length over `axes` for each input channel, and those lengths. Both are F32.
EvenWeight withEvenChannels(Val weight, const Ints& axes);
/// The same of a conv's weight, with gains that broadcast to its input.
EvenWeight evenConvWeight(GraphBuilder& g, const Node& conv);

/// As `withPreparedWeight`.
Val withRoundedWeight(OpName op, const Node& node, Val operands, Val gains, Val steps, Attrs extra = {});

/// Why `node`, with this many input channels, cannot be computed from `operand`s. Empty if it can.
std::string refuseRounding(const Node& node, Expr channels, DType operand, const Target& target);

/// To scale, round and store one vector, beyond what a copy takes. From the instructions generated.
double roundingCycles(DType operand);

}  // namespace kiln::cpu
