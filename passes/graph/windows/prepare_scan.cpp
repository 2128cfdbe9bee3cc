// Normalising comes before resampling, and only a few slices are ever stored in between:
//
//   find each channel's shift and scale
//   for each slice: note the range of its rows and columns, to which a spline is clipped
//   for each slab of the result: normalise the slices that it reads, and resample them along each axis
#include "passes/graph/windows/prepare_scan.h"

#include <algorithm>

#include "lib/graph/grid_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/trip.h"
#include "lib/support/error.h"
#include "passes/graph/windows/taps.h"

namespace kiln {
namespace {

using namespace ops;
using Source = Normalization::Source;

const Ints kSpatialAxes = {1, 2, 3};

/// Bool [1, size...]: where any channel is not zero, and the holes that those voxels enclose.
Val outlineOf(Val scan) {
  GraphBuilder& g = scan.builder();
  const auto cell = [](Cell state) { return static_cast<double>(state); };
  const Val isZero = reduce(eq(scan, 0), {0}, Reducer::Min);
  const Val cells = select(isZero, g.scalar(DType::U8, cell(Cell::Dry)), cell(Cell::Wall));
  const Vals flooded = Trip::repeatWhile(g, "flood", {g.scalar(DType::Bool, 1), cells}, [](Trip& trip) {
    Val next = trip.carried[1];
    for (const int64_t axis : kSpatialAxes) next = flood(next, axis);
    return Vals{reshape(reduce(!eq(next, trip.carried[1]), kSpatialAxes, Reducer::Max), {}), next};
  });
  return !eq(flooded[1], cell(Cell::Wet));
}

/// The cropped and normalised scan, of which any run of slices can be had inside a loop.
class NormalizedScan {
 public:
  NormalizedScan(Val scan, const ScanGrid& grid, const std::vector<Normalization>& channels)
      : scan_(scan), grid_(grid), channels_(channels) {
    const Val cropped = slices(scan, 0, grid[0].cropped);
    if (std::ranges::count(channels, Source::MaskedZScore, &Normalization::source) > 0)
      outline_ = outlineOf(cropped);
    for (const Normalization& channel : channels)
      statistics_.push_back(measure(clipped(cropped, std::ssize(statistics_)), channel));
  }

  Val slices(Trip& trip, Expr first, Expr count) const {
    const Val raw = slices(trip(scan_), first, count);
    Vals parts;
    for (int64_t i = 0; i < std::ssize(channels_); ++i) {
      Val part = (clipped(raw, i) - trip(statistics_[i].shift)) / trip(statistics_[i].scale);
      if (channels_[i].source == Source::MaskedZScore)
        part = select(sliceAxis(trip(outline_), 1, first, count), part, 0);
      parts.push_back(part);
    }
    return concat(parts, 0);
  }

 private:
  struct Statistics {
    Val shift, scale;
  };

  Val slices(Val scan, Expr first, Expr count) const {
    return box(scan, {0, grid_[0].cropStart + first, grid_[1].cropStart, grid_[2].cropStart},
               {scan.dim(0), count, grid_[1].cropped, grid_[2].cropped});
  }

  Val clipped(Val raw, int64_t number) const {
    const Normalization& channel = channels_[number];
    const Val x = sliceAxis(raw, 0, number, 1);
    return channel.low == -INFINITY && channel.high == INFINITY ? x : min(max(x, channel.low), channel.high);
  }

  Statistics measure(Val x, const Normalization& channel) const {
    constexpr double kLeastScale = 1e-8;  // nnU-Net's, for a flat scan.
    GraphBuilder& g = x.builder();
    const auto total = [](Val terms) { return reduce(terms, kSpatialAxes, Reducer::Sum); };
    switch (channel.source) {
      case Source::Given: return {g.scalar(x.dtype(), channel.shift), g.scalar(x.dtype(), channel.scale)};
      case Source::ZScore: {
        const auto [mean, variance] = moments(x, kSpatialAxes);
        return {mean, max(sqrt(variance), kLeastScale)};
      }
      case Source::MaskedZScore: {
        const Val count = max(total(cast(outline_, x.dtype())), 1);
        const Val mean = total(select(outline_, x, 0)) / count, deviation = select(outline_, x - mean, 0);
        return {mean, max(sqrt(total(deviation * deviation) / count), kLeastScale)};
      }
      case Source::MinMax: {
        const Val least = reduce(x, kSpatialAxes, Reducer::Min);
        return {least, max(reduce(x, kSpatialAxes, Reducer::Max) - least, kLeastScale)};
      }
    }
    bug("unknown normalization");
  }

  const Val scan_;
  const ScanGrid& grid_;
  const std::vector<Normalization>& channels_;
  Val outline_;
  std::vector<Statistics> statistics_;
};

/// A bound on the resampled values, which broadcasts to them.
struct Bound {
  Op op;  ///< Max for a lower bound, and Min for an upper one.
  Val values;
};

/// A spline overshoots, so it is clipped to the range of its channel, or of its own slice if that is thick.
std::vector<Bound> splineBounds(GraphBuilder& g, const NormalizedScan& scan, const ScanGrid& grid,
                                const std::vector<Taps>& taps) {
  constexpr std::array kReducers = {Reducer::Min, Reducer::Max};
  const Vals stacks = Trip::repeat(g, "survey", grid[0].cropped, {}, [&](Trip& trip) {
    const Val slice = scan.slices(trip, trip.number, 1);
    Vals extremes;
    for (const Reducer reducer : kReducers) {
      for (const int64_t along : {3, 2}) extremes.push_back(reduce(slice, {along}, reducer));
    }
    return extremes;
  });
  const auto unstacked = [](Val stack) {  // From [depth, channels, 1, height, width].
    return reshape(transpose(stack, {1, 0, 2, 3, 4}),
                   {stack.dim(1), stack.dim(0), stack.dim(3), stack.dim(4)});
  };

  std::vector<Bound> bounds;
  for (size_t side = 0; side < kReducers.size(); ++side) {
    const Val ofRows = unstacked(stacks[2 * side]), ofColumns = unstacked(stacks[2 * side + 1]);
    const Val ofChannel = reduce(ofRows, kSpatialAxes, kReducers[side]);
    for (int64_t axis = 0; axis < kScanAxes; ++axis) {
      Ints others = kSpatialAxes;
      std::erase(others, 1 + axis);
      const Val ofSlices = reduce(axis < 2 ? ofRows : ofColumns, others, kReducers[side]);
      const Val ofNearest = taps[axis].apply(ofSlices, 1 + axis, 0, 0, grid[axis].resampled, std::identity());
      const Val isThick = eq(g.dim(select(grid[axis].isThickToNetwork, 1, 0)), 1);
      bounds.push_back({side == 0 ? Op::Max : Op::Min, select(isThick, ofNearest, ofChannel)});
    }
  }
  return bounds;
}

}  // namespace

Val prepareScan(Val scan, const ScanGrid& grid, const ScanOptions& options) {
  // Enough to outweigh the 24 further slices that a spline reads, and little beside the network's memory.
  constexpr int64_t kSlabSlices = 16;
  GraphBuilder& g = scan.builder();
  const NormalizedScan normalized(scan, grid, options.channels);
  std::vector<Taps> taps;
  for (const ScanAxis& axis : grid)
    taps.emplace_back(g, axis.cropped, axis.resampled, axis.isThickToNetwork, options.toNetwork);
  const std::vector<Bound> bounds =
      options.toNetwork.order == 3 ? splineBounds(g, normalized, grid, taps) : std::vector<Bound>();

  const Expr depth = grid[0].resampled;
  const Expr step = abbreviated(clamp(kSlabSlices * depth / grid[0].cropped, 1, kSlabSlices));
  const Val volume =
      zeros(g, "volume", scan.dtype(), {scan.dim(0), depth, grid[1].resampled, grid[2].resampled});
  return Trip::repeat(g, "slab", ceilDiv(depth, step), {volume}, [&](Trip& slab) {
    const Expr begin = abbreviated(slab.number * step), count = abbreviated(clamp(depth - begin, 1, step));
    const Expr first = taps[0].sourceOf(begin, 0);
    const Expr last = taps[0].sourceOf(begin + count - 1, taps[0].weights.dim(0) - 1);
    Val x = normalized.slices(slab, first, abbreviated(max(last + 1 - first, 1)));
    x = taps[0].apply(x, 1, first, begin, count, std::ref(slab));
    for (const int64_t axis : {1, 2})
      x = taps[axis].apply(x, 1 + axis, 0, 0, grid[axis].resampled, std::ref(slab));
    for (const Bound& bound : bounds) {
      const Val values = slab(bound.values);
      x = binary(bound.op, x, values.dim(1) == 1 ? values : sliceAxis(values, 1, begin, count));
    }
    return Vals{overlay(slab.carried[0], x, {0, begin, 0, 0})};
  })[0];
}

}  // namespace kiln
