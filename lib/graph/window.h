// The sliding window of a convolution or a pool, of any rank.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

/// Along each axis, tap t of output o reads the input at o * stride + t * dilation - pad. What falls outside
/// the input takes no part. The output's size stands in for the padding at the far end, and for ceil mode.
struct Window {
  Ints filter;  ///< Taps along each axis. As an attribute it has ONNX's name, "kernel".
  Ints strides, dilations;
  Exprs pads;
  Shape size;

  static Window of(const Node& node);
  Attrs toAttrs() const;

  int rank() const { return static_cast<int>(filter.size()); }
  int64_t taps() const { return elementCount(filter); }
  /// Whether each output of a conv of `input` is made from the one input in the same place.
  bool isPointwiseOn(const Shape& input) const {
    return taps() * elementCount(strides) == 1 && pads == Exprs(rank(), 0) &&
           size == Shape(input.begin() + 2, input.end());
  }
  Expr source(int axis, Expr output, Expr tap) const {
    return output * strides[axis] + tap * dilations[axis] - pads[axis];
  }
};

}  // namespace kiln
