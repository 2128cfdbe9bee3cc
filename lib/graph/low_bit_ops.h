// "low_bit_matmul" {bits, block, shape}: a product with a weight that is stored as codes of a few bits.
// Inputs:
//
//   x        [..., K]
//   codes    I32 [panels, words, panel]. A word holds neighbours along K, the first lowest.
//   scales   [panels, blocks, panel]. A block is a whole number of words, and the last is padded.
//   zeros    Like the scales, or one number of rank 3. The weight is (code - zero) * scale.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/op.h"

namespace kiln {

/// The geometry of such a product, and how to read its weight.
struct LowBitWeight {
  using Load = std::function<Expr(int input, const Exprs& index)>;
  /// A weight is code * scale + offset.
  struct Levels {
    Expr scale, offset;
  };

  explicit LowBitWeight(const Node& node);

  /// `column` counts within the panel, and `k` along the sum.
  Levels levelsAt(const Load& load, Expr panel, Expr k, Expr column) const;
  Expr wordAt(const Load& load, Expr panel, Expr k, Expr column) const;
  /// The F32 weight at `place` in a word.
  Expr unpack(Expr word, Expr place, const Levels& levels) const;
  Expr rows() const;
  /// The index into x or into the product.
  Exprs indexAt(Expr row, Expr column) const;
  /// Of the codes, the scales and the zeros.
  double bytes() const;

  const Node& node;
  const int64_t bits, perWord, block, depth, columns;
  const Shape rowAxes;  ///< Of x, and of the product: all but the last.
};

namespace ops {

/// x times a weight of N columns, each a panel of its own: `codes` is [N, words], and the others are
/// [N, blocks], or for the zeros [1, 1].
Val lowBitMatmul(Val x, Val codes, Val scales, Val zeros, int64_t bits, int64_t block);

/// The low-bit product `node` on `x`, with its weight in panels of another width. It keeps its choice.
Val withLowBitPanels(const Node& node, Val x, int64_t panel);

}  // namespace ops
}  // namespace kiln
