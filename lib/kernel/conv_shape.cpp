#include "lib/kernel/conv_shape.h"

namespace kiln {

double shareOfTapsInside(const Node& conv) {
  const Window window = Window::of(conv);
  double share = 1;
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Expr outputs = window.size[axis], extent = conv.inputs[0]->shape()[axis + 2];
    double inside = 0;
    for (int64_t tap = 0; tap < window.filter[axis]; ++tap) {
      const auto outputsBefore = [&](Expr place) {
        return typicalValue(
            min(ceilDiv(max(place - window.source(axis, 0, tap), 0), window.strides[axis]), outputs));
      };
      inside += static_cast<double>(outputsBefore(extent) - outputsBefore(0));
    }
    share *= std::max(inside, 1.0) / (typical(outputs) * static_cast<double>(window.filter[axis]));
  }
  return share;
}

}  // namespace kiln
