// What the two fused attentions share. Their inputs are the queries, the transposed keys, the values and
// perhaps a mask to add. A block takes `queries` queries of one head through the keys, `keys` at a time. Of a
// large head, it has the sums for only some of the values' columns.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/gpu/schedules/matrix_operand.h"

namespace kiln::gpu {

/// The head size of the queries or the values, padded to a power of two.
inline int64_t paddedHead(const Value* matrix, int64_t least) {
  return std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(matrix->shape().back().value())), least);
}

/// The columns of the values that one block takes. More sums do not fit in registers.
inline int64_t columnsOfBlock(const Node& attention, int64_t least) {
  constexpr int64_t kMostColumns = 256;
  return std::min(paddedHead(attention.inputs[2], least), kMostColumns);
}

/// The part of an attention that one block computes.
struct QueryBlock {
  Kernel& kernel;
  LoopBuilder& code;
  Expr thread;
  Exprs head;
  Expr firstQuery, firstColumn;

  Expr extent(int input, int fromEnd) const { return kernel.node.inputs[input]->shape().end()[-fromEnd]; }
  Expr queryCount() const { return extent(0, 2); }
  Expr keyCount() const { return extent(1, 1); }
  /// The tiles of keys that the mask does not hide from all of the block's queries.
  Expr visibleKeyTiles() const;

  GemmOperand operand(int input) const;
  /// From the product of a query and a key; minus infinity past the last key.
  Expr score(Expr row, Expr key, Expr product) const;
  void store(Expr row, Expr column, Expr value) const;
};

class AttentionImplementation : public Implementation {
 public:
  explicit AttentionImplementation(std::string name) : Implementation(std::move(name), "attention") {}

  std::string refusal(const Node& node, const Target& target) const override;
  /// Notes on the node how far ahead of itself a query can see, if a constant mask limits that.
  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override;
  /// Heads side by side, as the projection that follows wants them.
  Layout outputLayout(const Node& node) const override {
    return node.output()->rank() == 4 ? Layout::ordered({0, 2, 1, 3}) : Layout{};
  }

 protected:
  /// Of the two products, each under its tiling.
  static double productSeconds(const Node& node, const Config& config, const GemmTiling& scores,
                               const GemmTiling& output, const Target& target);
  static void forEachBlock(Kernel& kernel, int threads, const std::function<void(const QueryBlock&)>& body);
};

}  // namespace kiln::gpu
