// Along one axis, output q * s + r of a transposed conv (before cropping) is the sum over j of
// x[q - j] * w[j * s + r]. For each phase r that is a plain conv of stride 1 with ceil(k / s) taps, so no
// inserted zero is multiplied. The phases become output channels, and views interleave them again.

#include "lib/graph/ops.h"
#include "lib/graph/real_taps.h"
#include "lib/graph/rewrite.h"
#include "lib/reference/evaluator.h"
#include "passes/graph/passes.h"
#include "passes/graph/phases.h"

namespace kiln {
namespace {

using namespace ops;

// [C, O, k...] to [groups * phases... * O, C / groups, taps...], with the taps reversed.
Val phaseWeights(Val weight, const Window& window, const Ints& taps, int64_t groups) {
  const int rank = window.rank();
  Exprs after(weight.rank(), 0);
  Shape split = {groups, weight.dim(0) / groups, weight.dim(1)};
  Exprs starts(3, 0);
  Exprs steps(3, 1);
  for (int axis = 0; axis < rank; ++axis) {
    after[axis + 2] = taps[axis] * window.strides[axis] - window.filter[axis];
    split.insert(split.end(), {taps[axis], window.strides[axis]});
    starts.insert(starts.end(), {taps[axis] - 1, 0});
    steps.insert(steps.end(), {taps[axis] == 1 ? 1 : -1, 1});
  }
  const Val padded = pad(weight, weight.builder().scalar(weight.dtype(), 0), Exprs(weight.rank(), 0), after);
  const Val reversed = slice(reshape(padded, split), starts, steps, split);

  Ints order = {0};
  for (int axis = 0; axis < rank; ++axis) order.push_back(4 + 2 * axis);
  order.insert(order.end(), {2, 1});
  Shape shape = {groups * elementCount(window.strides) * weight.dim(1), split[1]};
  for (int axis = 0; axis < rank; ++axis) {
    order.push_back(3 + 2 * axis);
    shape.emplace_back(taps[axis]);
  }
  return reshape(transpose(reversed, order), shape);
}

// [N, groups * phases... * O, q...] to [N, groups * O, q * phases...]
struct Interleaving {
  Shape split;
  Ints order;
  Shape merged;

  Interleaving(const Shape& phases, const Ints& strides, int64_t groups) {
    const int rank = static_cast<int>(strides.size());
    const Expr channelsPerGroup = phases[1] / (groups * elementCount(strides));
    split = joined(joined({phases[0], groups}, toShape(strides)), {channelsPerGroup});
    order = {0, 1, 2 + rank};
    merged = {phases[0], groups * channelsPerGroup};
    for (int axis = 0; axis < rank; ++axis) {
      split.push_back(phases[axis + 2]);
      order.insert(order.end(), {3 + rank + axis, 2 + axis});
      merged.push_back(phases[axis + 2] * strides[axis]);
    }
  }
};

// An output that no input reaches has only zero taps. It stays 0 even where a norm has made every input NaN.
Val withUnreachedZero(Val y, Val x, const Window& window) {
  GraphBuilder& g = y.builder();
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t stride = window.strides[axis], taps = window.filter[axis];
    const Expr end = (x.dim(axis + 2) - 1) * stride + taps;
    const bool reachesAll = taps > stride && (window.size[axis] + window.pads[axis] <= end) == true;
    if (taps % stride == 0 || reachesAll) continue;
    const Val place =
        g.iota(withDim(Shape(y.rank(), 1), axis + 2, window.size[axis]), axis + 2) + g.dim(window.pads[axis]);
    y = select((place < g.dim(end)) & (place % static_cast<double>(stride) < static_cast<double>(taps)), y,
               0);
  }
  return y;
}

bool hasPhases(const Node& node) {
  const Window window = Window::of(node);
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.strides[axis] > 1 && window.dilations[axis] > 1) return false;
  }
  return isStatic(node.inputs[1]->shape()) && node.inputs[1]->type.size() != 0 &&
         node.output()->type.size() != 0;
}

}  // namespace

void noteZeroTaps(Val conv, const std::function<Val(Val)>& rewrite, const Shape& shape,
                  const std::optional<Tensor>& earlier) {
  Graph scratch;
  GraphBuilder g(scratch);
  const Val real = earlier ? g.constant(*earlier) : g.scalar(DType::Bool, 1);
  scratch.results = {rewrite(ops::broadcast(real, shape)).value()};
  setRealTaps(*conv->producer, evaluate(scratch, {})[0]);
}

Val interleavePhases(Val phases, const Ints& strides, int64_t groups, const Exprs& crop, const Shape& size) {
  const auto [split, order, merged] = Interleaving(phases.shape(), strides, groups);
  const Val whole = reshape(transpose(reshape(phases, split), order), merged);
  const Val cropped = slice(whole, crop, Exprs(crop.size(), 1), joined({whole.dim(0), whole.dim(1)}, size));
  if (cropped.shape() == phases.shape()) return cropped;
  // The conv's epilogue ends with this, and so puts each phase in its place.
  return copy(cropped, Layout::channelsLast(phases.rank()).order);
}

std::optional<Phases> phasesBehind(const Value* interleaved) {
  const auto before = [](const Value* value, OpName op) {
    return value != nullptr && value->producedBy(op) != nullptr ? value->producer->inputs[0] : nullptr;
  };
  const Value* moved = before(before(interleaved, "copy"), "reshape");
  const Value* split = before(moved, "transpose");
  Value* phases = before(split, "reshape");
  const int rank = interleaved->rank() - 2;
  if (phases == nullptr || phases->rank() != rank + 2 || split->rank() != 2 * rank + 3) return std::nullopt;
  const Shape strides(split->shape().begin() + 2, split->shape().begin() + 2 + rank);
  if (!isStatic(strides)) return std::nullopt;
  const Interleaving expected(phases->shape(), toInts(strides), 1);
  if (expected.split != split->shape() || expected.order != moved->producer->get<Ints>("perm") ||
      expected.merged != interleaved->shape())
    return std::nullopt;
  return Phases{phases, toInts(strides)};
}

Val convTransposeByPhases(Val x, Val weight, const Window& window, int64_t groups) {
  Window plain{.strides = Ints(window.rank(), 1), .dilations = window.dilations};
  Exprs crop = {0, 0};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t stride = window.strides[axis];
    plain.filter.push_back((window.filter[axis] + stride - 1) / stride);
    plain.pads.push_back((plain.filter[axis] - 1) * window.dilations[axis] - window.pads[axis] / stride);
    crop.push_back(window.pads[axis] % stride);
    plain.size.push_back(ceilDiv(crop.back() + window.size[axis], stride));
  }
  const auto byPhase = [&](Val each) { return phaseWeights(each, window, plain.filter, groups); };
  const Val phases = conv(x, byPhase(weight), plain, groups);
  noteZeroTaps(phases, byPhase, withDim(weight.shape(), 0, groups));
  return withUnreachedZero(interleavePhases(phases, window.strides, groups, crop, window.size), x, window);
}

void expandTransposedConvs(Graph& graph, const Backend& backend) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) -> Vals {
    if (!node.is("conv_transpose") || !hasPhases(node)) return {};
    const auto takesIt = [&](const Implementation* impl) {
      return impl->op == node.op->name && impl->refusal(node, backend.target).empty();
    };
    if (std::ranges::any_of(backend.implementations(), takesIt)) return {};
    return {convTransposeByPhases(g.wrap(node.inputs[0]), g.wrap(node.inputs[1]), Window::of(node),
                                  node.integer("groups"))};
  });
}

}  // namespace kiln
