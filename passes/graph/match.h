// Helpers for recognising patterns.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// Whether an operand of this shape broadcasts to `target`, and so varies along no other axis.
inline bool fitsWithin(const Shape& shape, const Shape& target) {
  return shape.size() <= target.size() &&
         std::equal(shape.rbegin(), shape.rend(), target.rbegin(),
                    [](Expr own, Expr full) { return own == 1 || own == full; });
}

struct WithConstant {
  Value* other;
  Value* constant;
};

/// The operands of `value`, if it comes from the commutative `op` on a constant and a tensor of its shape.
inline std::optional<WithConstant> matchWithConstant(const Value* value, OpName op) {
  const Node* node = value->producedBy(op);
  for (int i = 0; node != nullptr && i < 2; ++i) {
    Value* other = node->inputs[i];
    if (node->inputs[1 - i]->constant() != nullptr && other->shape() == value->shape())
      return WithConstant{other, node->inputs[1 - i]};
  }
  return std::nullopt;
}

}  // namespace kiln
