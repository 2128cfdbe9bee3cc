#include "passes/graph/conv_forms.h"

#include <algorithm>
#include <numeric>

#include "lib/graph/ops.h"
#include "lib/graph/real_taps.h"
#include "passes/graph/phases.h"
#include "passes/graph/upsampled_convs.h"

namespace kiln {
namespace {

using namespace ops;

bool allAre(const Ints& values, int64_t value) {
  return std::ranges::count(values, value) == std::ssize(values);
}

// Some taps never leave the padding, as in a causal conv of a clip's first frame, or where a dilation is as
// large as the image.
Val withoutTapsInPadding(GraphBuilder& g, const Node& node) {
  Window window = Window::of(node);
  Exprs firstTaps = {0, 0};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Expr extent = node.inputs[0]->shape()[axis + 2];
    int64_t first = 0, end = window.filter[axis];
    while (first + 1 < end && (window.source(axis, window.size[axis] - 1, first) < 0) == true) ++first;
    while (first + 1 < end && (window.source(axis, 0, end - 1) >= extent) == true) --end;
    firstTaps.emplace_back(first);
    window.pads[axis] = -window.source(axis, 0, first);
    window.filter[axis] = end - first;
    if (window.filter[axis] == 1) window.dilations[axis] = 1;
  }
  if (window.taps() == Window::of(node).taps()) return {};
  const auto used = [&](Val filter) {
    return slice(filter, firstTaps, Exprs(filter.rank(), 1),
                 joined({filter.dim(0), filter.dim(1)}, toShape(window.filter)));
  };
  const Val sums = conv(g.wrap(node.inputs[0]), used(g.wrap(node.inputs[1])), window, node.integer("groups"));
  if (const auto real = realTapsOf(node)) noteZeroTaps(sums, used, toShape(real->shape()), real);
  return sums;
}

// A conv of dilation d is a plain one on each of the d interleaved lattices of an axis. With the lattices as
// further samples of the batch, Winograd applies.
Val onLattices(GraphBuilder& g, const Node& node) {
  const Window window = Window::of(node);
  if (allAre(window.dilations, 1) || !allAre(window.strides, 1)) return {};
  const Val x = g.wrap(node.inputs[0]);
  const int rank = window.rank();
  Window plain{window.filter, window.strides, Ints(rank, 1), Exprs(rank, 0)};
  Exprs after = {0, 0};
  Shape split = {x.dim(0), x.dim(1)}, lattices = {x.dim(0) * elementCount(window.dilations), x.dim(1)};
  Ints order = {0};
  for (int axis = 0; axis < rank; ++axis) {
    plain.size.push_back(ceilDiv(window.size[axis], window.dilations[axis]));
    lattices.push_back(plain.size[axis] + window.filter[axis] - 1);
    after.push_back(lattices.back() * window.dilations[axis] - x.dim(axis + 2) - window.pads[axis]);
    split.insert(split.end(), {lattices.back(), window.dilations[axis]});
    order.push_back(3 + 2 * axis);
  }
  order.push_back(1);
  for (int axis = 0; axis < rank; ++axis) order.push_back(2 + 2 * axis);
  const Val padded = pad(x, g.scalar(x.dtype(), 0), joined({0, 0}, window.pads), after);
  const Val apart =
      copy(reshape(transpose(reshape(padded, split), order), lattices), Layout::channelsLast(x.rank()).order);
  const Val sums = conv(apart, g.wrap(node.inputs[1]), plain, node.integer("groups"));
  if (const auto real = realTapsOf(node)) setRealTaps(*sums->producer, *real);

  split[1] = sums.dim(1);
  Shape whole = {x.dim(0), sums.dim(1)};
  for (int axis = 0; axis < rank; ++axis) {
    split[2 + 2 * axis] = plain.size[axis];
    whole.push_back(plain.size[axis] * window.dilations[axis]);
  }
  const Val together =
      reshape(transpose(reshape(sums, permuted(split, order)), inversePermutation(order)), whole);
  return copy(slice(together, Exprs(x.rank(), 0), Exprs(x.rank(), 1), node.output()->shape()),
              apart->type.layout.order);
}

// A conv to a few channels leaves most lanes idle. Several neighbouring outputs along the last axis fill
// them, as the channels of a strided conv whose filter holds a shifted copy for each.
Val severalAtOnce(GraphBuilder& g, const Node& node) {
  constexpr int64_t kLanes = 16;  // The most that a vector has, and the narrowest tile on a GPU.
  Window window = Window::of(node);
  const Val weight = g.wrap(node.inputs[1]);
  const int64_t count = kLanes / weight.dim(0).value();
  if (count < 2 || node.integer("groups") != 1 || window.filter.back() == 1 ||
      window.strides.back() * window.dilations.back() != 1)
    return {};
  const Exprs none(weight.rank(), 0);
  const auto shiftedCopies = [&](Val filter) {
    Vals shifted;
    for (int64_t i = 0; i < count; ++i)
      shifted.push_back(pad(filter, filter.builder().scalar(filter.dtype(), 0),
                            withDim(none, filter.rank() - 1, i),
                            withDim(none, filter.rank() - 1, count - 1 - i)));
    return concat(shifted, 0);
  };
  window.filter.back() += count - 1;
  window.strides.back() = count;
  window.size.back() = ceilDiv(window.size.back(), count);
  Ints phases(window.rank(), 1);
  phases.back() = count;
  const Val sums = conv(g.wrap(node.inputs[0]), shiftedCopies(weight), window);
  noteZeroTaps(sums, shiftedCopies, withDim(weight.shape(), 1, 1), realTapsOf(node));
  return interleavePhases(sums, phases, 1, none, Window::of(node).size);
}

// A strided conv of a few channels gathers its inputs one by one. With the phases of the stride as further
// channels, it is a plain one whose rows load whole, and which suits a halo or Winograd. The channels are
// padded to a multiple of `kUnit`.
template <int64_t kUnit>
Val withPhasesAsChannels(GraphBuilder& g, const Node& node) {
  constexpr int64_t kMostChannels = 32;
  const Window window = Window::of(node);
  const Val x = g.wrap(node.inputs[0]), weight = g.wrap(node.inputs[1]);
  const int rank = window.rank();
  const int64_t channels = weight.dim(1).value() * elementCount(window.strides);
  if (node.integer("groups") != 1 || allAre(window.strides, 1) || !allAre(window.dilations, 1) ||
      channels > kMostChannels)
    return {};
  const auto byPhase = [&](Val tensor, const Exprs& before, const Shape& cells) {
    const Val zero = tensor.builder().scalar(tensor.dtype(), 0);
    const Exprs none(tensor.rank(), 0);
    Exprs after = {0, 0};
    Shape split = {tensor.dim(0), tensor.dim(1)};
    Ints order = {0, 1};
    for (int axis = 0; axis < rank; ++axis) {
      after.push_back(cells[axis] * window.strides[axis] - tensor.dim(axis + 2) - before[axis]);
      split.insert(split.end(), {cells[axis], window.strides[axis]});
      order.push_back(3 + 2 * axis);
    }
    for (int axis = 0; axis < rank; ++axis) order.push_back(2 + 2 * axis);
    const Val phases = transpose(reshape(pad(tensor, zero, joined({0, 0}, before), after), split), order);
    return pad(reshape(phases, joined({tensor.dim(0), channels}, cells)), zero, none,
               withDim(none, 1, (kUnit - channels % kUnit) % kUnit));
  };
  Window plain{{}, Ints(rank, 1), window.dilations, Exprs(rank, 0), window.size};
  Shape cells;
  for (int axis = 0; axis < rank; ++axis) {
    plain.filter.push_back(ceilDiv(window.filter[axis], window.strides[axis]).value());
    cells.push_back(max(window.size[axis] + plain.filter[axis] - 1,
                        ceilDiv(x.dim(axis + 2) + window.pads[axis], window.strides[axis])));
  }
  const auto filterByPhase = [&](Val filter) { return byPhase(filter, plain.pads, toShape(plain.filter)); };
  const Val sums = conv(copy(byPhase(x, window.pads, cells), Layout::channelsLast(x.rank()).order),
                        filterByPhase(weight), plain);
  noteZeroTaps(sums, filterByPhase, weight.shape(), realTapsOf(node));
  return sums;
}

// No group can use Winograd, so each of a few becomes a conv of its own.
Val withGroupsApart(GraphBuilder& g, const Node& node) {
  constexpr int64_t kMostConvs = 8;
  const Val x = g.wrap(node.inputs[0]), weight = g.wrap(node.inputs[1]);
  const int64_t groups = node.integer("groups");
  const Expr outputs = weight.dim(0) / groups, inputs = weight.dim(1);
  if (groups == 1 || groups > kMostConvs || inputs * outputs == 1) return {};
  Vals parts;
  for (int64_t group = 0; group < groups; ++group) {
    const auto ofGroup = [&](Val filter) { return sliceAxis(filter, 0, group * outputs, outputs); };
    parts.push_back(conv(sliceAxis(x, 1, group * inputs, inputs), ofGroup(weight), Window::of(node)));
    if (const auto real = realTapsOf(node)) noteZeroTaps(parts.back(), ofGroup, toShape(real->shape()), real);
  }
  return concat(parts, 1);
}

// For each output channel, which taps are real for any input channel.
std::vector<std::vector<bool>> usedTaps(const Tensor& realTaps, int64_t taps) {
  std::vector used(realTaps.shape()[0], std::vector<bool>(taps));
  for (int64_t i = 0; i < realTaps.size(); ++i) {
    if (realTaps.getInt(i) != 0) used[i / taps / realTaps.shape()[1]][i % taps] = true;
  }
  return used;
}

// The phases of a transposed conv use different taps: 27 of 64 for a 3x3x3 filter of stride 2. A pointwise
// conv multiplies by those alone, as blocks of channels, and each output sums its blocks from the neighbours.
Val byUsedTaps(GraphBuilder& g, const Node& node) {
  constexpr int64_t kMostTaps = 8;   // Each is a load in the kernel that sums.
  constexpr int64_t kNarrowest = 8;  // A smaller block leaves most lanes of that kernel idle.
  const Window window = Window::of(node);
  const int64_t taps = window.taps();
  const std::optional<Tensor> realTaps = realTapsOf(node);
  if (node.integer("groups") != 1 || !allAre(window.strides, 1) || !realTaps || taps > kMostTaps) return {};
  const Tensor& weight = *node.inputs[1]->constant();
  const auto used = usedTaps(*realTaps, taps);
  const int64_t channels = std::ssize(used), inputs = weight.shape()[1];
  int64_t width = channels;
  for (int64_t channel = 1; channel < channels; ++channel) {
    if (used[channel] != used[channel - 1]) width = std::gcd(width, channel);
  }
  if (width == channels || width < kNarrowest) return {};

  constexpr double kUnused = -1;  // As an index it is the last block, whose products are then dropped.
  std::vector<double> blocks;
  int blockCount = 0;
  std::vector blockOf(taps, std::vector<double>(channels / width, kUnused));
  for (int64_t first = 0; first < channels; first += width) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      if (!used[first][tap]) continue;
      blockOf[tap][first / width] = blockCount++;
      for (int64_t i = first * inputs; i < (first + width) * inputs; ++i)
        blocks.push_back(weight.as<float>()[i * taps + tap]);
    }
  }
  const Val x = g.wrap(node.inputs[0]);
  const Ints ones(window.rank(), 1);
  const Shape volume(x.shape().begin() + 2, x.shape().end());
  const Val products = conv(
      x,
      g.constant(Tensor::ofDoubles(DType::F32, joined({std::ssize(blocks) / inputs, inputs}, ones), blocks)),
      {ones, ones, ones, Exprs(window.rank(), 0), volume});
  const Val apart = reshape(products, joined({x.dim(0), products.dim(1) / width, width}, volume));
  Val sum;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Exprs at = unflatten(tap, toShape(window.filter));
    Exprs before(3, 0), after(3, 0);
    for (int axis = 0; axis < window.rank(); ++axis) {
      before.push_back(-window.source(axis, 0, at[axis]));
      after.push_back(window.size[axis] - volume[axis] - before.back());
    }
    const Val chosen = g.constant(Tensor::ofDoubles(DType::I32, {channels / width}, blockOf[tap]));
    const Val isUsed = reshape(chosen, joined({channels / width, 1}, toShape(ones))) > kUnused;
    const Val term = pad(select(isUsed, take(apart, chosen, 1), 0), g.scalar(DType::F32, 0), before, after);
    sum = sum.defined() ? sum + term : term;
  }
  return reshape(sum, node.output()->shape());
}

}  // namespace

std::vector<CandidateForm> convFormsFor(const DeviceTraits& traits) {
  return {{withoutTapsInPadding},
          // On a GPU it also costs launches, which no estimate sees yet.
          {beforeUpsampling, traits.hasCaches},
          {onLattices},
          {severalAtOnce},
          {byUsedTaps},
          {withGroupsApart},
          // One instruction of a tensor core sums 16 halves.
          {traits.hasSlowGathers ? withPhasesAsChannels<16> : withPhasesAsChannels<1>}};
}

}  // namespace kiln
