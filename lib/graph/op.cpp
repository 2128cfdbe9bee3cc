#include "lib/graph/op.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 4> kReducerNames = {"sum", "product", "max", "min"};

}  // namespace

const OpDef* findOp(std::string_view name) {
  static const auto table = [] {
    std::unordered_map<std::string_view, OpDef> byName;
    for (const OpDefs& family :
         {elementwiseOps(), movementOps(), indexingOps(), rowOps(), sequentialOps(), contractionOps(),
          attentionOps(), packedOps(), quantizedOps(), controlOps()}) {
      for (const OpDef& op : family) byName.emplace(op.name, op);
    }
    return byName;
  }();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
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
  if (node.outputs.empty() || node.op->pattern == Pattern::View || node.is("constant") || node.is("copy"))
    return 0;
  const auto size = [](const Value* value) { return static_cast<double>(typicalValue(value->type.size())); };
  const auto dim = [&](int input, int axis) {
    return static_cast<double>(typicalValue(node.inputs[input]->shape()[axis]));
  };
  const double outputs = size(node.output());
  if (node.is("conv") || node.is("integer_conv") || node.is("packed_conv") || node.is("winograd_conv")) {
    const auto channels = node.attrs.contains("channels") ? node.integer("channels") : dim(0, 1);
    return 2 * outputs * channels / node.integer("groups") * Window::of(node).taps();
  }
  if (node.is("conv_transpose")) return 2 * size(node.inputs[0]) * dim(1, 1) * Window::of(node).taps();
  if (node.is("matmul") || node.is("integer_matmul") || node.is("packed_matmul"))
    return 2 * outputs * dim(0, node.inputs[0]->rank() - 1);
  if (node.is("attention")) {
    const int last = node.output()->rank() - 1;
    return 2 * outputs / std::max(dim(2, last), 1.0) * dim(1, last) * (dim(0, last) + dim(2, last));
  }
  if (node.is("sparse_product")) return 2 * outputs * dim(0, node.integer("channel_axis"));
  if (node.is("pool")) return outputs * Window::of(node).taps();
  if (node.op->row) return size(node.inputs[0]);
  if (node.regions.empty()) return node.op->pattern == Pattern::Elementwise ? outputs : 0;
  double total = 0;
  for (const auto& member : node.regions[0].nodes) total += flopsOf(*member);
  return total;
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
