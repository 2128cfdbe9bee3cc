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
OpDefs gridOps();
OpDefs contractionOps();
OpDefs attentionOps();
OpDefs packedOps();
OpDefs lowBitOps();
OpDefs quantizedOps();
OpDefs controlOps();

/// The type rule of an op whose output has input 0's dtype and the "shape" attribute's shape.
inline Types inferFromShapeAttr(const Node& node) {
  return {{node.inputs[0]->dtype(), node.get<Exprs>("shape")}};
}
/// The type rule of an op whose output is like input 0.
inline Types inferLikeInput(const Node& node) { return {{node.inputs[0]->dtype(), node.inputs[0]->shape()}}; }

/// For a fact such as an op's `response`, where that is the same of every node.
template <typename Fact>
auto always(Fact fact) {
  return [fact](const auto&...) { return fact; };
}

/// For an op's `rules`: throws unless `holds`, saying that the op needs `what`.
void requireOf(const Node& node, bool holds, std::string_view what);
template <typename List>
int64_t lengthOf(const Node& node, std::string_view attribute) {
  return std::ssize(node.get<List>(attribute));
}
/// The rules of an op with an "axis" attribute.
void checkAxis(const Node& node);
/// Those of a conv, before or after its weight is prepared.
void checkConvWindow(const Node& node);
/// Those of a product of its first `factors` operands.
void checkFactors(const Node& node, int factors);

/// The `inputBox` of a conv or a pool.
Box boxUnderWindow(const Node& node, const Box& box);

double convFlops(const Node& node);
double matmulFlops(const Node& node);
/// The `fold` of "winograd_weight_transform". It works in F64.
Tensor transformWinogradWeight(const Node& node, const std::vector<Tensor>& inputs);

/// For an op's `element` at `index`: combines `term` over nested loops of `extents`.
Expr accumulate(const Node& node, Operands& in, const Exprs& index, Reducer reducer, const Shape& extents,
                const std::function<Expr(const Exprs&)>& term);

/// The dtype of a conv or a matmul of any kind.
DType sumTypeOf(const Node& node);
/// The shape of an elementwise node's output.
Shape commonShape(const Node& node);
/// The operands, ready for an elementwise node.
Vals broadcastTogether(Vals operands);

void requireSameDType(const Vals& operands);
int lanesOf(const Exprs& index);

}  // namespace kiln
