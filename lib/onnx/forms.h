// Tensors whose rank only a run can tell.
//
// PyTorch's `squeeze` drops an axis only if its size is 1, and exporters keep that: as a Squeeze with no
// axes, or as an If whose branches differ in rank. Kiln's ranks are static, so such a tensor lives only in
// the importer, as its elements and a list of the forms that they may take. A node that reads it is imported
// once for each form, under that form's condition. A form that the node cannot take becomes a guard, and when
// the results agree in rank they are an ordinary tensor again. That is usually so after a node or two.
#pragma once

#include "lib/onnx/scope.h"

namespace kiln::frontend {

/// Starts the message for an output that still has several forms.
constexpr std::string_view kRankVaries = "only a run can tell the rank of";

/// The elements of `x` in one of `forms`, of which exactly one holds. Those of one rank make an ordinary
/// tensor.
Item inOneOf(Scope& scope, Val x, std::vector<Form> forms);

using Branch = std::function<Items(Scope&)>;
/// The results of one branch or the other, which may differ in rank.
Items eitherOf(Scope& scope, Expr condition, const Branch& then, const Branch& otherwise);

/// The results of `use`, which is given `item` as an ordinary tensor.
Items forEachForm(Scope& scope, const Item& item, const std::function<Items(Scope&, Val)>& use);

}  // namespace kiln::frontend
