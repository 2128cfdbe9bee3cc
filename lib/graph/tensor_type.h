// What the graph knows about a tensor.
#pragma once

#include <string>
#include <vector>

#include "lib/ir/expr.h"
#include "lib/support/tensor.h"

namespace kiln {

using Shape = Exprs;

/// Where a tensor's elements lie in memory. Ops index tensors logically and never look at this; only the
/// ports that load and store do, so no op exists once per layout.
struct Layout {
  /// The axes from outermost to innermost. Empty means in their own order.
  Ints order;
  /// For a tensor that is a slice of a larger one: the larger one's shape. Empty means dense.
  Shape enclosing;

  static Layout ordered(Ints order);
  static Layout channelsLast(int rank);
  /// For a weight, whose channels then lie side by side as those of a channels-last tensor do.
  static Layout firstAxisLast(int rank);
  bool operator==(const Layout&) const = default;
};

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;
  Layout layout;

  int rank() const { return static_cast<int>(shape.size()); }
  Expr size() const;
  Expr byteSize() const { return size() * bytesOf(dtype); }
  /// The shape with any padding, or that of the tensor which it is a slice of.
  const Shape& room() const { return layout.enclosing.empty() ? shape : layout.enclosing; }
  Ints axisOrder() const;
  /// The same without the axes of extent 1.
  Ints extendedAxes() const;
  /// In elements, by logical axis.
  Exprs strides() const;
  /// Whether the axes lie in `order`, overlooking those of extent 1.
  bool liesInOrder(const Ints& order) const;
  bool isPlain() const;
  bool operator==(const TensorType&) const = default;
};

/// A size as estimates take it: at its typical value, and at least 1.
double typical(Expr size);

/// 0, 1... count - 1.
Ints firstAxes(int64_t count);
bool isStatic(const Shape& shape);
Shape toShape(const Ints& extents);
/// The extents of a static shape.
Ints toInts(const Shape& shape);

template <typename T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// items[order[0]], items[order[1]]...
template <typename T>
std::vector<T> permuted(const std::vector<T>& items, const Ints& order) {
  std::vector<T> result;
  for (const int64_t axis : order) result.push_back(items[axis]);
  return result;
}
Ints inversePermutation(const Ints& order);

using SpellSymbol = std::function<std::string(Expr)>;
/// Such as "[1, 3, height, width]" and "f32[1, 64, 56, 56] channels_last".
std::string toString(const Shape& shape, const SpellSymbol& spell = {});
std::string toString(const TensorType& type, const SpellSymbol& spell = {});

}  // namespace kiln
