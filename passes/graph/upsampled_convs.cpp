#include "passes/graph/upsampled_convs.h"

#include <algorithm>

#include "lib/graph/ops.h"
#include "passes/graph/match.h"
#include "passes/graph/phases.h"

namespace kiln {
namespace {

using namespace ops;

// [outputs, inputs, filter...] as the weight of the transposed conv that does the same.
Val turned(Val weight) {
  Exprs lastTap = {0, 0}, backwards = {1, 1};
  for (int axis = 2; axis < weight.rank(); ++axis) {
    lastTap.push_back(weight.dim(axis) - 1);
    backwards.emplace_back(-1);
  }
  Ints swapped = firstAxes(weight.rank());
  std::swap(swapped[0], swapped[1]);
  return transpose(slice(weight, lastTap, backwards, weight.shape()), swapped);
}

Window turned(Window window) {
  for (int axis = 0; axis < window.rank(); ++axis)
    window.pads[axis] = window.filter[axis] - 1 - window.pads[axis];
  return window;
}

// The sum of the filters that the places of a block bring, each shifted to its place.
Val spreadOverBlock(Val filter, const Upsampling& upsampling) {
  GraphBuilder& g = filter.builder();
  const Ints block = joined(Ints{1, 1}, upsampling.factors), ones(block.size(), 1);
  const auto toEnd = [&](Exprs place) {
    for (size_t axis = 0; axis < block.size(); ++axis) place[axis] = block[axis] - 1 - place[axis];
    return place;
  };
  if (upsampling.mixing == nullptr) {
    Window window{block, ones, ones, toEnd(Exprs(block.size(), 0)), filter.shape()};
    std::ranges::transform(window.size, window.pads, window.size.begin(), std::plus());
    return pool(filter, window, Reducer::Sum);
  }
  const Val mixing = g.wrap(upsampling.mixing->inputs[1]);
  const Val byInput = transpose(reshape(mixing, {mixing.dim(0), mixing.dim(1)}), {1, 0});
  const Val rows = reshape(filter, {filter.dim(0), filter->type.size() / filter.dim(0)});
  Val sum;
  for (int64_t phase = 0; phase < elementCount(block); ++phase) {
    const Val mixed = matmul(sliceAxis(byInput, 1, phase * filter.dim(0), filter.dim(0)), rows);
    const Exprs place = unflatten(phase, toShape(block));
    const Val shifted = pad(reshape(mixed, withDim(filter.shape(), 0, mixing.dim(1))),
                            g.scalar(filter.dtype(), 0), place, toEnd(place));
    sum = sum.defined() ? sum + shifted : shifted;
  }
  return sum;
}

// What a conv makes of a bias differs only at the first and the last output of an axis, which meet padding.
// So it is a table of three places an axis, with views that repeat the middle one.
Val convOfBias(Val bias, Val filter, const Window& window, const Shape& input) {
  Window small = turned(window);
  Shape extents = {1, filter.dim(0)};
  Ints repeats = {1};
  Exprs starts = {0};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t size = window.size[axis].asInt().value_or(0);
    const Expr lastInside = window.source(axis, size - 2, window.filter[axis] - 1);
    if (size < 3 || (window.source(axis, 1, 0) >= 0 && lastInside < input[axis + 2]) != true) return {};
    small.size[axis] = 3;
    extents.push_back(input[axis + 2] - (size - 3));
    repeats.push_back(size - 2);
    starts.emplace_back(size - 3);
  }
  // Channels lie side by side in the table, as they do in the kernel that adds it.
  const Ints order = Layout::channelsLast(filter.rank()).order;
  const Val table = transpose(convTranspose(broadcast(bias, extents), filter, small), order);
  const Val spread = slice(repeat(table, joined(repeats, {1})), joined(starts, {0}), Exprs(table.rank(), 1),
                           joined(joined({1}, window.size), {filter.dim(1)}));
  return transpose(spread, inversePermutation(order));
}

Val convOfUpsampled(const Upsampling& upsampling, Val filter, const Window& window) {
  const Val spread = spreadOverBlock(filter, upsampling);
  Window strided = turned(window);
  strided.strides = upsampling.factors;
  strided.filter = toInts({spread.shape().begin() + 2, spread.shape().end()});
  // A flag that names either conv, such as --keep-fp32, is about the one that they become.
  GraphBuilder& g = filter.builder();
  const std::vector<std::string> origins = g.origins;
  if (upsampling.mixing != nullptr) addOrigins(g.origins, upsampling.mixing->origins);
  const Val sums = convTransposeByPhases(g.wrap(upsampling.source), spread, strided, 1);
  g.origins = origins;
  return sums;
}

std::optional<Upsampling> upsamplingOf(const Value* upsampled) {
  if (const Node* copies = upsampled->producedBy("repeat")) {
    const Ints& factors = copies->get<Ints>("factors");
    if (factors[0] * factors[1] != 1) return std::nullopt;
    return Upsampling{copies->inputs[0], {factors.begin() + 2, factors.end()}};
  }
  // If anything else reads it, its conv must run all the same.
  if (upsampled->uses > 1) return std::nullopt;
  Value* bias = nullptr;
  if (const Node* sum = upsampled->producedBy("add")) {
    const Shape channels = withDim(Shape(upsampled->rank(), 1), 1, upsampled->shape()[1]);
    std::tie(upsampled, bias) = std::pair(sum->inputs[0], sum->inputs[1]);
    if (bias->constant() == nullptr || !fitsWithin(bias->shape(), channels) || upsampled->uses > 1 ||
        upsampled->shape() != sum->output()->shape())
      return std::nullopt;
  }
  const std::optional<Phases> phases = phasesBehind(upsampled);
  const Node* mixing = phases ? phases->value->producedBy("conv") : nullptr;
  if (mixing == nullptr || mixing->inputs[1]->constant() == nullptr || mixing->integer("groups") != 1 ||
      !mixing->marks.realTaps.empty() || !Window::of(*mixing).isPointwiseOn(mixing->inputs[0]->shape()))
    return std::nullopt;
  return Upsampling{mixing->inputs[0], phases->strides, mixing, bias};
}

Values partsOf(Value* input) {
  const Node* join = input->producedBy("concat");
  return join != nullptr ? join->inputs : Values{input};
}

}  // namespace

std::optional<Upsampling> Upsampling::behind(Value* input) {
  for (const Value* part : partsOf(input)) {
    if (std::optional<Upsampling> upsampling = upsamplingOf(part)) {
      upsampling->result = part;
      return upsampling;
    }
  }
  return std::nullopt;
}

Val beforeUpsampling(GraphBuilder& g, const Node& node) {
  const Window window = Window::of(node);
  if (node.integer("groups") != 1 || !node.marks.realTaps.empty() ||
      elementCount(window.strides) * elementCount(window.dilations) != 1)
    return {};
  const Node* join = node.inputs[0]->producedBy("concat");
  const Values parts = partsOf(node.inputs[0]);
  if (parts.size() > 2 || (join != nullptr && join->integer("axis") != 1) || !parts[0]->shape()[1].isConst())
    return {};
  const std::optional<Upsampling> upsampling = Upsampling::behind(node.inputs[0]);
  if (!upsampling) return {};
  const size_t own = upsampling->result == parts[0] ? 0 : 1;
  const auto weightOf = [&](size_t part) {
    return sliceAxis(g.wrap(node.inputs[1]), 1, part * parts[0]->shape()[1], parts[part]->shape()[1]);
  };
  const Val filter = turned(weightOf(own));
  Val bias;
  if (upsampling->bias != nullptr) {
    bias = convOfBias(g.wrap(upsampling->bias), filter, window, parts[own]->shape());
    if (!bias.defined()) return {};
  }
  // The conv that comes first takes the sum as its epilogue, and only a plain one can gather moments there.
  const Val skipped = parts.size() > 1 ? conv(g.wrap(parts[1 - own]), weightOf(1 - own), window) : Val();
  Val sums = convOfUpsampled(*upsampling, filter, window);
  if (skipped.defined()) sums = skipped + sums;
  return bias.defined() ? sums + bias : sums;
}

}  // namespace kiln
