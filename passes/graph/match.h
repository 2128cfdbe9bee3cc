// Helpers for recognising patterns.
#pragma once

#include <optional>

#include "lib/graph/graph.h"

namespace kiln {

/// The value of a constant with one element.
inline std::optional<double> scalarOf(const Value* value) {
  const Tensor* tensor = value->constant();
  return tensor != nullptr && tensor->size() == 1 ? std::optional(tensor->getDouble(0)) : std::nullopt;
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
