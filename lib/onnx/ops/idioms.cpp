#include "lib/onnx/ops/idioms.h"

#include <algorithm>
#include <cmath>

#include "lib/support/error.h"

namespace kiln::frontend {

Ints axesBetween(int64_t first, int64_t end) {
  Ints axes;
  for (int64_t axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

Shape dimsOf(Val x, int64_t first, std::optional<int64_t> end) {
  return permuted(x.shape(), axesBetween(first, end.value_or(x.rank())));
}

Val expectShape(Val x, const Shape& shape, const std::string& what) {
  Expr fits = x.rank() == std::ssize(shape);
  for (int axis = 0; axis < x.rank() && fits != false; ++axis) fits = fits && eq(x.dim(axis), shape[axis]);
  if (fits == false) fail("{} has shape {}, but must have {}", what, toString(x.shape()), toString(shape));
  for (int axis = 0; axis < x.rank(); ++axis) {
    x.builder().require(eq(x.dim(axis), shape[axis]), what + " has size {} on axis {}, but must have {}",
                        {x.dim(axis), axis, shape[axis]});
  }
  return slice(x, Exprs(x.rank(), 0), Exprs(x.rank(), 1), shape);
}

Val unsqueeze(Val x, int64_t axis) {
  return reshape(x, joined(joined(dimsOf(x, 0, axis), {1}), dimsOf(x, axis)));
}

Val squeeze(Val x, const Ints& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) {
      shape.push_back(x.dim(axis));
    } else {
      x.builder().require(eq(x.dim(axis), 1), "cannot squeeze axis {}, whose size is {}",
                          {axis, x.dim(axis)});
    }
  }
  return reshape(x, shape);
}

Val splitAxis(Val x, int64_t axis, const Shape& parts) {
  return reshape(x, joined(joined(dimsOf(x, 0, axis), parts), dimsOf(x, axis + 1)));
}

Val mergeAxes(Val x, int64_t first, int64_t end) {
  return reshape(x, joined(joined(dimsOf(x, 0, first), {product(dimsOf(x, first, end))}), dimsOf(x, end)));
}

Val moveAxis(Val x, int64_t from, int64_t to) {
  Ints perm = firstAxes(x.rank());
  perm.erase(perm.begin() + from);
  perm.insert(perm.begin() + to, from);
  return transpose(x, perm);
}

Val swapLastAxes(Val x) { return moveAxis(x, x.rank() - 1, x.rank() - 2); }

Val pick(Val x, int64_t axis, Expr position) { return squeeze(sliceAxis(x, axis, position, 1), {axis}); }

Val reversed(Val x, int64_t axis) {
  return slice(x, withDim(Exprs(x.rank(), 0), axis, x.dim(axis) - 1), withDim(Exprs(x.rank(), 1), axis, -1),
               x.shape());
}

Val stack(Vals parts, int64_t axis) {
  for (Val& part : parts) part = unsqueeze(part, std::min<int64_t>(axis, part.rank()));
  return concat(parts, axis);
}

Val padAxis(Val x, int64_t axis, Expr before, Expr after, double fill) {
  const Exprs none(x.rank(), 0);
  return pad(x, x.builder().scalar(x.dtype(), fill), withDim(none, axis, before), withDim(none, axis, after));
}

Val alongAxis(Val vector, int64_t axis, int64_t rank) {
  return reshape(vector, withDim(Shape(rank - axis, 1), 0, vector->type.size()));
}

Val positions(GraphBuilder& g, Expr count, int64_t axis, int64_t rank, DType dtype) {
  return cast(g.iota(withDim(Shape(rank - axis, 1), 0, count), 0), dtype);
}

Val number(GraphBuilder& g, Expr size, DType dtype) {
  return size.isConst() ? g.constant(Tensor::ofInts(dtype, {}, {size.value()})) : cast(g.dim(size), dtype);
}

Val filled(GraphBuilder& g, DType dtype, const Shape& shape, double value) {
  return broadcast(g.scalar(dtype, value), shape);
}

Val floorMod(Val a, Val b) {
  const Val remainder = a % b;
  if (isUnsignedInt(a.dtype())) return remainder;
  return select(((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0)), remainder + b, remainder);
}

Val saturated(Val x, DType to) {
  const double half = std::ldexp(1, bitsOf(to) - 1);
  return cast(isSignedInt(to) ? clamp(x, -half, half - 1) : clamp(x, 0, 2 * half - 1), to);
}

// The quotient undoes what rounding 1 + x lost.
Val logOnePlus(Val x) {
  const Val sum = x + 1;
  return select(eq(sum, 1) | eq(sum, INFINITY), x, log(sum) * (x / (sum - 1)));
}

Val takeAlong(Val data, Val indices, int64_t axis) {
  if (data.rank() != indices.rank()) {
    fail("data {} and indices {} must have the same rank", toString(data.shape()), toString(indices.shape()));
  }
  Ints from = firstAxes(data.rank());
  from[axis] = kIndexed;
  return gather(data, {indices}, from, indices.shape());
}

Val continuous(GraphBuilder& g, const std::function<Val()>& formula) {
  const auto& nodes = g.graph().nodes;
  const size_t first = nodes.size();
  const Val result = formula();
  for (size_t i = first; i < nodes.size(); ++i) {
    Node& node = *nodes[i];
    if (node.op->pattern != Pattern::Elementwise) continue;
    bool matters = outliersOf(node) == Outliers::MayMake;
    for (int operand = 0; operand < std::ssize(node.inputs); ++operand)
      matters |= responseOf(node, operand) != Response::Smooth;
    if (matters) node.marks.isContinuous = true;
  }
  return result;
}

}  // namespace kiln::frontend
