#include "passes/graph/outlier_flow.h"

#include <algorithm>
#include <cmath>

#include "lib/graph/op.h"
#include "lib/graph/real_taps.h"
#include "lib/graph/window.h"
#include "passes/graph/divisors.h"

namespace kiln {
namespace {

// A fill or a mask's value of this size may be a no-data value.
bool holdsOutlier(const Tensor& constant) {
  constexpr double kLargestOrdinary = 256;
  for (int64_t i = 0; isFloat(constant.dtype()) && i < constant.size(); ++i) {
    if (!(std::abs(constant.getDouble(i)) <= kLargestOrdinary)) return true;
  }
  return false;
}

// An op with a pole makes no outliers while it keeps away from that.
bool makesOutliers(const Node& node) {
  if (outliersOf(node) != Outliers::MayMake) return false;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    if (responseOf(node, i) == Response::Pole) return nearnessToZero(node.inputs[i]) == NearZero::Maybe;
  }
  return true;
}

// Whether some output has no real tap for some input channel.
bool ignoresChannels(const Node& conv) {
  const std::optional<Tensor> real = realTapsOf(conv);
  const int64_t taps = Window::of(conv).taps();
  for (int64_t first = 0; real && first < real->size(); first += taps) {
    int64_t tap = 0;
    while (tap < taps && real->getInt(first + tap) == 0) ++tap;
    if (tap == taps) return true;
  }
  return false;
}

bool leavesGaps(const Node& transposedConv) {
  const Window window = Window::of(transposedConv);
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.filter[axis] < window.strides[axis] || window.dilations[axis] > 1) return true;
  }
  return false;
}

// Unlike the comparison within an activation.
bool isMask(const Value* condition) {
  return condition->type.size() != 1 &&
         (condition->producer == nullptr || !condition->producer->marks.isContinuous);
}

// Whether the node's result has places, along the spatial axes, that do not depend on all of its operands.
bool addsPlaces(const Node& node) {
  if (node.is("conv")) return hasWindowsInPadding(node) || ignoresChannels(node);
  if (node.is("conv_transpose")) return leavesGaps(node);
  if (node.is("scatter") || node.is("sample")) return true;
  if (node.is("select")) return isMask(node.inputs[0]);
  if (!node.is("pad") && !node.is("concat")) return false;
  const Shape &from = node.inputs[0]->shape(), &to = node.output()->shape();
  const auto isOther = [&](const Value* input) { return behindViews(input) != behindViews(node.inputs[0]); };
  return to.size() > 2 && !std::equal(to.begin() + 2, to.end(), from.begin() + 2) &&
         std::ranges::any_of(node.inputs, isOther);
}

}  // namespace

bool hasWindowsInPadding(const Node& conv) {
  const Window window = Window::of(conv);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Expr extent = conv.inputs[0]->shape()[axis + 2];
    // At other sizes than the typical, the last window may start up to a stride later.
    const int64_t slack = extent.isConst() ? 0 : window.strides[axis] - 1;
    if (typicalValue(window.source(axis, 0, window.filter[axis] - 1)) < 0 ||
        typicalValue(window.source(axis, window.size[axis] - 1, 0)) + slack >= typicalValue(extent))
      return true;
  }
  return false;
}

OutlierFlow::OutlierFlow(const Graph& graph) : exposed_(graph.results.begin(), graph.results.end()) {
  for (const auto& node : graph.nodes) {
    if (node->is("conv")) convRank_ = std::max(convRank_, node->output()->rank());
  }
  for (auto at = graph.nodes.rbegin(); at != graph.nodes.rend(); ++at) {
    const Node& node = **at;
    const bool leadsOn = std::ranges::any_of(
        node.outputs, [&](const auto& output) { return beforeNewPlaces_.contains(output.get()); });
    if (addsPlaces(node) || (leadsOn && !normalizesVolume(node) && !summarizesRows(node)))
      beforeNewPlaces_.insert(node.inputs.begin(), node.inputs.end());
  }
  for (const auto& param : graph.params) origins_[param.get()] = Origin::Fresh;
  for (const auto& node : graph.nodes) {
    const Origin origin = originAfter(*node);
    for (const auto& output : node->outputs) origins_[output.get()] = origin;
  }
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (int i = 0; i < std::ssize((*node)->inputs); ++i) {
      if (exposes(**node, i)) exposed_.insert((*node)->inputs[i]);
    }
  }
}

OutlierFlow::Origin OutlierFlow::originOf(const Value* value) const {
  return value->dtype() == DType::Bool ? Origin::None : origins_.at(value);
}

OutlierFlow::Origin OutlierFlow::originAfter(const Node& node) const {
  if (!node.regions.empty()) return Origin::Fresh;
  if (normalizesVolume(node) && !beforeNewPlaces_.contains(node.output())) return Origin::None;
  Origin origin = Origin::None;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const Tensor* constant = node.inputs[i]->constant();
    if (constant != nullptr && !node.op->weight && !node.op->absorbsConstants && holdsOutlier(*constant))
      origin = Origin::Fresh;
    // Indices only choose among the data.
    const bool isIndex = i > 0 && !isFloat(node.inputs[i]->dtype()) && isFloat(node.inputs[0]->dtype());
    if (!isIndex) origin = std::max(origin, originOf(node.inputs[i]));
  }
  if (node.op->weight) return isFloat(node.output()->dtype()) ? std::min(origin, Origin::Products) : origin;
  const bool readsData = std::ranges::any_of(node.inputs, [](const Value* input) {
    return input->constant() == nullptr && input->producedBy("dims") == nullptr;
  });
  return readsData && makesOutliers(node) ? Origin::Fresh : origin;
}

bool OutlierFlow::exposes(const Node& node, int operand) const {
  if (!node.regions.empty() || node.outputs.empty()) return true;
  if (normalizesVolume(node)) return false;
  const bool sums = node.is("moments") || (node.is("reduce") && reducerOf(node) == Reducer::Sum);
  if (sums && spansVolume(node.inputs[operand], node.output()->shape())) return false;
  return outliersOf(node) != Outliers::PassesOn ||
         std::ranges::any_of(node.outputs, [&](const auto& output) { return isExposed(output.get()); });
}

// A norm of each frame of a clip has too few axes.
bool OutlierFlow::spansVolume(const Value* whole, const Shape& reduced) const {
  return convRank_ > 0 && whole->rank() >= convRank_ && std::ssize(reduced) == whole->rank() &&
         product({reduced.begin() + 2, reduced.end()}) == 1;
}

bool OutlierFlow::normalizesVolume(const Node& node) const {
  if (node.marks.isNormScaling) return spansVolume(node.output(), node.inputs[1]->shape());
  if (!node.is("normalize") || node.get<Ints>("axes").size() < 2) return false;
  Shape reduced = node.output()->shape();
  for (const int64_t axis : node.get<Ints>("axes")) reduced[axis] = 1;
  return spansVolume(node.output(), reduced);
}

}  // namespace kiln
