// The operands that a guarded product has after its own. lib/kernel/fallback.h says what they are for.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// Counted from Marks::firstFallback. A sparse product has only the first.
enum FallbackOperand : uint8_t {
  kAllClear,     ///< One Bool.
  kTapMask,      ///< Which taps are real. It broadcasts to kPlainWeight.
  kPlainWeight,  ///< [taps, channels of a group, outputs]

  // In place of that, Winograd's weight is transformed back. Each tap is a sum of a few terms.
  kFirstTerms = kPlainWeight,  ///< I32: each tap's first term, and then their count.
  kTermPlaces,                 ///< I32 [terms, 2]: the point, and the row of channel 0.
  kTermFactors,                ///< F32 [terms]
};

inline bool isGuarded(const Node& node) { return node.marks.firstFallback != 0; }
inline int ownOperandCount(const Node& node) {
  return isGuarded(node) ? node.marks.firstFallback : static_cast<int>(node.inputs.size());
}

/// Makes these the operands after the node's own. For a rule of `rewrite`, whose use counts it keeps.
inline void setFallbackOperands(Node& node, const Values& operands) {
  const int own = ownOperandCount(node);
  for (size_t i = own; i < node.inputs.size(); ++i) --node.inputs[i]->uses;
  node.inputs.resize(own);
  for (Value* operand : operands) ++node.inputs.emplace_back(operand)->uses;
  node.marks.firstFallback = operands.empty() ? 0 : own;
}

}  // namespace kiln
