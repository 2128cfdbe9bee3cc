// A conv as a matrix product, for every backend. A row is an output position of the whole batch, a column is
// an output channel, and each group is a product of its own. The sum runs over taps and input channels.
#pragma once

#include "lib/graph/window.h"
#include "lib/ir/loop_builder.h"

namespace kiln {

/// Of a conv with a fixed number of channels, before or after its weight is prepared.
struct ConvShape {
  Window window;
  Shape input;
  Shape positions;  ///< The output's shape without its channels.
  int64_t groups, inPerGroup, outPerGroup;

  static bool isKnown(const Node& conv) {
    return isStatic(conv.inputs[1]->shape()) && conv.inputs[0]->shape()[1].isConst();
  }

  explicit ConvShape(const Node& node)
      : window(Window::of(node)),
        input(node.inputs[0]->shape()),
        positions(node.output()->shape()),
        groups(node.integer("groups")),
        inPerGroup(input[1].value() / groups),
        outPerGroup(positions[1].value() / groups) {
    positions.erase(positions.begin() + 1);
  }

  Expr rows() const { return product(positions); }

  /// `position` is an index of `positions`, such as a row unflattened.
  Exprs outputAt(Expr group, Exprs position, Expr column) const {
    position.insert(position.begin() + 1, group * outPerGroup + column);
    return position;
  }

  Exprs inputAt(Expr group, const Exprs& position, const Exprs& tap, Expr channel) const {
    Exprs index = {position[0], group * inPerGroup + channel};
    for (int axis = 0; axis < window.rank(); ++axis)
      index.push_back(window.source(axis, position[axis + 1], tap[axis]));
    return index;
  }

  /// Whether an index from `inputAt` lies outside the padding. Tests only what the window can reach.
  Expr isInside(const Exprs& index) const {
    Expr inside = true;
    for (int axis = 0; axis < window.rank(); ++axis) {
      const Expr position = index[axis + 2], extent = input[axis + 2];
      const Expr last = window.source(axis, window.size[axis] - 1, window.filter[axis] - 1);
      if ((window.pads[axis] <= 0) != true) inside = inside && position >= 0;
      if ((last < extent) != true) inside = inside && position < extent;
    }
    return inside;
  }
};

/// The share of a conv's taps that meet its input and not the padding, at typical sizes.
double shareOfTapsInside(const Node& conv);

inline Layout channelsLast(const Node& conv) { return Layout::channelsLast(conv.output()->rank()); }

}  // namespace kiln
