#include "lib/graph/op.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "lib/graph/fallback_operands.h"
#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 4> kReducerNames = {"sum", "product", "max", "min"};

}  // namespace

const OpDef& definitionOf(OpName name) {
  static const auto table = [] {
    std::unordered_map<std::string_view, OpDef> byName;
    for (const OpDefs& family :
         {elementwiseOps(), movementOps(), indexingOps(), rowOps(), sequentialOps(), gridOps(),
          contractionOps(), attentionOps(), packedOps(), lowBitOps(), quantizedOps(), controlOps()}) {
      for (const OpDef& op : family) byName.emplace(op.name, op);
    }
    KILN_CHECK(byName.size() == std::size(kOpNames));
    return byName;
  }();
  return table.at(name);
}

void checkRules(const Node& node) {
  const OpDef& op = *node.op;
  const int64_t operands = ownOperandCount(node);
  requireOf(node, !isGuarded(node) || (op.weight && operands < std::ssize(node.inputs)),
            "to be a product with an all-clear, since it has a fallback");
  requireOf(node, operands >= op.operands.fewest && operands <= op.operands.most,
            fmt::format("{} operands", op.operands.fewest));
  requireOf(node, std::ssize(node.regions) == op.regions, fmt::format("{} regions", op.regions));
  if (op.rules) op.rules(node);
}

const Value* behindViews(const Value* value) {
  while (isView(value) && !value->producer->inputs.empty()) value = value->producer->inputs[0];
  return value;
}

bool needsPlainMemory(const Node& node, int operand) {
  return node.op->pattern == Pattern::Control || node.op->pattern == Pattern::Effect ||
         (node.op->updates && operand == 0);
}

bool readsOnce(const Node& node, int operand) {
  if (node.op->readsOnce) return node.op->readsOnce(node, operand);
  if (node.op->pattern != Pattern::Elementwise) return node.op->row || !hasLoops(node);
  const Expr size = node.inputs[operand]->type.size();
  return size == node.output()->type.size() || size == 1;  // A scalar is hoisted out of loops.
}

Box inputBoxOf(const Node& node, const Box& box) {
  if (node.op->inputBox) return node.op->inputBox(node, box);
  const Shape& shape = node.inputs[0]->shape();
  return node.op->pattern == Pattern::Elementwise && shape == node.output()->shape()
             ? box
             : Box{Exprs(shape.size(), 0), shape};
}

Response responseOf(const Node& node, int operand) {
  if (!isFloat(node.inputs[operand]->dtype())) return Response::Smooth;
  const bool givesFloats = !node.outputs.empty() && isFloat(node.output()->dtype());
  const Response own = node.op->response ? node.op->response(node, operand)
                       : givesFloats     ? Response::Smooth
                                         : Response::Jumps;
  if (!node.marks.isContinuous) return own;
  return own == Response::Jumps || own == Response::Magnifies ? Response::Magnifies : Response::Smooth;
}

Outliers outliersOf(const Node& node) {
  const bool moves = node.op->pattern == Pattern::View || node.op->pattern == Pattern::Movement;
  const Outliers own = node.op->outliers ? node.op->outliers(node)
                       : moves           ? Outliers::MayDrop
                                         : Outliers::MayMake;
  return own == Outliers::MayMake && node.marks.isContinuous ? Outliers::MayDrop : own;
}

void requireOf(const Node& node, bool holds, std::string_view what) {
  if (!holds) bug("{} needs {}", node.op->name, what);
}

void checkAxis(const Node& node) {
  const int64_t rank = node.inputs.empty() ? lengthOf<Exprs>(node, "shape") : node.inputs[0]->rank();
  requireOf(node, node.integer("axis") >= 0 && node.integer("axis") < rank, "an axis that its tensor has");
}

std::string_view nameOf(Reducer reducer) { return kReducerNames[static_cast<size_t>(reducer)]; }

Reducer reducerOf(const Node& node) {
  const auto* found = std::ranges::find(kReducerNames, node.get<std::string>("reducer"));
  KILN_CHECK(found != kReducerNames.end());
  return static_cast<Reducer>(found - kReducerNames.begin());
}

Expr identityOf(Reducer reducer, DType dtype) {
  if (reducer == Reducer::Sum || reducer == Reducer::Product)
    return constant(dtype, reducer == Reducer::Sum ? 0 : 1);
  const bool highest = reducer == Reducer::Min;
  if (isFloat(dtype)) return constant(dtype, highest ? INFINITY : -INFINITY);
  const int64_t lowest = isSignedInt(dtype) ? INT64_MIN >> (64 - bitsOf(dtype)) : 0;
  return Expr::intConst(dtype, highest ? ~lowest : lowest);
}

Expr combine(Reducer reducer, Expr a, Expr b) {
  if (a->dtype == DType::Bool) return reducer == Reducer::Sum || reducer == Reducer::Max ? a || b : a && b;
  if (reducer == Reducer::Sum) return a + b;
  if (reducer == Reducer::Product) return a * b;
  // Min and Max pass on a NaN in their second operand, so a constant goes first and needs no test.
  if (b.isConst()) std::swap(a, b);
  return select(isNan(a), a, reducer == Reducer::Max ? max(a, b) : min(a, b));
}

Exprs broadcastIndex(const Exprs& index, const Shape& shape) {
  Exprs result(index.end() - std::ssize(shape), index.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) result[axis] = 0;
  }
  return result;
}

Exprs reshapeIndex(const Exprs& index, const Shape& from, const Shape& to) {
  // Only runs of axes that merge or split go through a flat position, so the others need no division.
  Exprs result;
  size_t start = 0;
  for (size_t end = 1; end <= from.size(); ++end) {
    const Shape run(from.begin() + start, from.begin() + end);
    const Expr size = product(run);
    Shape match;
    while (result.size() + match.size() < to.size() && (end == from.size() || product(match) != size)) {
      match.push_back(to[result.size() + match.size()]);
    }
    if (end < from.size() && (product(match) != size || size == 0)) continue;
    const Exprs part = unflatten(flatten({index.begin() + start, index.begin() + end}, run), match);
    result.insert(result.end(), part.begin(), part.end());
    start = end;
  }
  result.resize(to.size(), 0);
  return result;
}

double flopsOf(const Node& node) {
  if (node.op->flops) return node.op->flops(node);
  if (node.op->row) return typical(node.inputs[0]->type.size());
  return node.op->pattern == Pattern::Elementwise ? typical(node.output()->type.size()) : 0;
}

void requireSameDType(const Vals& operands) {
  for (const Val& operand : operands) {
    if (operand.dtype() != operands[0].dtype()) {
      fail("operands must have one type, but are {} and {}", nameOf(operands[0].dtype()),
           nameOf(operand.dtype()));
    }
  }
}

int lanesOf(const Exprs& index) {
  int lanes = 1;
  for (const Expr e : index) lanes = std::max(lanes, e->lanes);
  return lanes;
}

}  // namespace kiln
