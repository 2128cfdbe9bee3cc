// A matmul or a 1x1 conv whose constant weight has been pruned, in block compressed sparse rows: what every
// backend's schedule shares. A block is one input channel by one panel of output channels. Taller blocks are
// runs of these, so a schedule chooses only the width.
#pragma once

#include "lib/graph/builder.h"
#include "lib/kernel/kernel.h"

namespace kiln {

/// The weight of a "conv" or a "matmul" as [inputs, outputs], whichever way the op stores it.
class SparseWeight {
 public:
  /// Why `node` has no such weight, or nothing.
  static std::string refusal(const Node& node);

  explicit SparseWeight(const Node& node);

  /// How many blocks of this width are not all zeros. From a sample, since many configs ask.
  double blockCount(int64_t width) const;
  /// The node as a "sparse_product" of such blocks.
  Val pack(GraphBuilder& g, int64_t width) const;

  const int64_t inputs, outputs;

 private:
  float at(int64_t input, int64_t output) const;
  bool hasBlock(int64_t input, int64_t panel, int64_t width) const;

  const Node& node_;
  std::span<const float> values_;
  bool isConv_;
};

/// A "sparse_product" as its schedule sees it: [rows, channels] times the blocks is [rows, columns].
class SparseProduct {
 public:
  explicit SparseProduct(Kernel& kernel);

  /// In the input or the output.
  Exprs indexAt(Expr row, Expr channel) const;
  /// A panel's blocks end where the next one's begin.
  Expr firstBlock(LoopBuilder& code, Expr panel) const;
  Expr channelOf(LoopBuilder& code, Expr block) const;
  Expr weightsOf(LoopBuilder& code, Expr block, Expr column) const;

  Expr rows, channels, columns;

 private:
  Ports& ports_;
  int64_t axis_;
  Shape positions_;
};

}  // namespace kiln
