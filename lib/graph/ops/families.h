// The definitions of the core ops, one file for each family.
#pragma once

#include "lib/graph/ops.h"
#include "lib/support/error.h"

namespace kiln {

using OpDefs = std::vector<OpDef>;
using Types = std::vector<TensorType>;

OpDefs elementwiseOps();
OpDefs movementOps();
OpDefs indexingOps();
OpDefs rowOps();
OpDefs sequentialOps();
OpDefs contractionOps();
OpDefs attentionOps();
OpDefs packedOps();
OpDefs quantizedOps();
OpDefs controlOps();

/// The type rule of an op whose output has input 0's dtype and the "shape" attribute's shape.
inline Types inferFromShapeAttr(const Node& node) {
  return {{node.inputs[0]->dtype(), node.get<Exprs>("shape")}};
}
/// The type rule of an op whose output is like input 0.
inline Types inferLikeInput(const Node& node) { return {{node.inputs[0]->dtype(), node.inputs[0]->shape()}}; }

/// The dtype of a conv or a matmul of any kind.
DType sumTypeOf(const Node& node);
/// The shape of an elementwise node's output.
Shape commonShape(const Node& node);
/// The operands, ready for an elementwise node.
Vals broadcastTogether(Vals operands);

void requireSameDType(const Vals& operands);
int lanesOf(const Exprs& index);

}  // namespace kiln
