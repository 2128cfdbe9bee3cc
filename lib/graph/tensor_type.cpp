#include "lib/graph/tensor_type.h"

#include <algorithm>
#include <numeric>

#include "lib/ir/loop_builder.h"
#include "lib/support/text.h"

namespace kiln {

Layout Layout::ordered(Ints order) {
  return std::ranges::is_sorted(order) ? Layout{} : Layout{std::move(order)};
}

Layout Layout::channelsLast(int rank) {
  Ints order = firstAxes(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return ordered(order);
}

Layout Layout::firstAxisLast(int rank) {
  Ints order = firstAxes(rank);
  std::ranges::rotate(order, order.begin() + 1);
  return ordered(order);
}

Expr TensorType::size() const { return product(shape); }

Ints TensorType::axisOrder() const { return layout.order.empty() ? firstAxes(rank()) : layout.order; }

Ints TensorType::extendedAxes() const {
  Ints axes = axisOrder();
  std::erase_if(axes, [&](int64_t axis) { return shape[axis] == 1; });
  return axes;
}

Exprs TensorType::strides() const {
  const Ints order = axisOrder();
  Exprs strides(rank());
  Expr stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride = stride * room()[*axis];
  }
  return strides;
}

bool TensorType::liesInOrder(const Ints& order) const {
  return extendedAxes() == TensorType{dtype, shape, {order}}.extendedAxes();
}

bool TensorType::isPlain() const { return layout.enclosing.empty() && liesInOrder({}); }

double typical(Expr size) { return static_cast<double>(std::max<int64_t>(typicalValue(size), 1)); }

Ints firstAxes(int64_t count) {
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

bool isStatic(const Shape& shape) { return std::ranges::all_of(shape, &Expr::isConst); }

Shape toShape(const Ints& extents) { return {extents.begin(), extents.end()}; }

Ints toInts(const Shape& shape) {
  Ints extents;
  for (const Expr dim : shape) extents.push_back(dim.value());
  return extents;
}

Ints inversePermutation(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

std::string toString(const Shape& shape, const SpellSymbol& spell) {
  return "[" + join(shape, ", ", [&](Expr dim) { return toString(dim, spell); }) + "]";
}

std::string toString(const TensorType& type, const SpellSymbol& spell) {
  std::string text = std::string(nameOf(type.dtype)) + toString(type.shape, spell);
  if (const Ints& order = type.layout.order; !order.empty()) {
    text += order == Layout::channelsLast(type.rank()).order ? " channels_last"
                                                             : " order[" + join(order, ", ") + "]";
  }
  if (!type.layout.enclosing.empty()) text += " within" + toString(type.layout.enclosing, spell);
  return text;
}

}  // namespace kiln
