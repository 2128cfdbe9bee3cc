// Ops that read an image at positions that they compute: a few taps on each axis, blended.
#include <cmath>

#include "lib/graph/grid_ops.h"
#include "lib/onnx/ops/families.h"
#include "lib/reference/strided.h"

namespace kiln::frontend {
namespace {

constexpr int kMaxSampledAxes = 4;

// A whole position on one axis, as a float, and its weight.
struct Tap {
  Val position, weight;
};
using Taps = std::vector<Tap>;

Taps linearTaps(Val position) {
  const Val low = floor(position);
  return {{low, 1 - (position - low)}, {low + 1, position - low}};
}

Taps cubicTaps(Val position) {
  Taps taps;
  for (const double offset : {-1, 0, 1, 2}) {
    const Val at = floor(position) + offset;
    taps.push_back({at, cubicWeight(abs(at - position), -0.75)});
  }
  return taps;
}

// Combines the weighted elements at each choice of one tap for each of x's last axes. Outside x is zero.
// `from` and `indices` say, as for a gather, how the axes before those are read.
Val blend(Val x, Ints from, const Vals& indices, const std::vector<Taps>& taps, const Shape& shape,
          Op combine = Op::Add) {
  const auto first = std::ssize(from);
  from.resize(x.rank(), kIndexed);
  Val total;
  Ints choice(taps.size(), 0);
  do {
    Vals at = indices;
    Val weight = x.builder().scalar(x.dtype(), 1);
    Val inside = x.builder().scalar(DType::Bool, 1);
    for (size_t axis = 0; axis < taps.size(); ++axis) {
      const Tap& tap = taps[axis][choice[axis]];
      const Val index = cast(tap.position, DType::I64);
      at.push_back(clamp(index, 0, number(x.builder(), x.dim(first + axis) - 1)));
      inside = inside & eq(index, at.back());
      weight = weight * tap.weight;
    }
    const Val term = select(inside, gather(x, at, from, shape) * weight, 0);
    total = total.defined() ? binary(combine, total, term) : term;
  } while (reference::advance(choice, Ints(taps.size(), std::ssize(taps[0]))));
  return total;
}

// One axis of GridSample's image.
struct GridAxis {
  GridAxis(Call& call, Val coordinate, Expr extent)
      : padding(call.choice("padding_mode", {"zeros", "border", "reflection"})),
        alignCorners(call.flag("align_corners")),
        size(number(call.g, extent, coordinate.dtype())),
        position(alignCorners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2) {}

  Val padded(Val at) const {
    if (padding == "zeros") return at;
    if (padding == "reflection") {
      const double margin = alignCorners ? 0 : 0.5;
      const Val span = size - (1 - 2 * margin);
      at = span - abs(abs(at + margin) % max(span * 2, 1) - span) - margin;
    }
    return clamp(at, 0, size - 1);
  }

  Taps nearest() const { return {{round(padded(position)), size.builder().scalar(size.dtype(), 1)}}; }
  Taps cubic() const {
    Taps taps = cubicTaps(position);
    for (Tap& tap : taps) tap.position = padded(tap.position);
    return taps;
  }

  std::string padding;
  bool alignCorners;
  Val size, position;
};

Outputs gridSample(Call& call) {
  const Val given = call.inputOfRank(0, 3, 2 + kMaxSampledAxes);
  const Val x = isFloat(given.dtype()) ? promoted(given) : cast(given, DType::F32);
  const int rank = x.rank() - 2;
  const Shape size = dimsOf(call.input(1, x.rank()), 1, rank + 1);
  const Val grid =
      cast(expectShape(call.input(1), joined(joined({x.dim(0)}, size), {rank}), "the grid"), x.dtype());
  const std::string mode = call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const auto interpolate = [&] {
    Vals positions;
    std::vector<Taps> taps;
    for (int axis = 0; axis < rank; ++axis) {
      const GridAxis along(call, unsqueeze(pick(grid, rank + 1, rank - 1 - axis), 1), x.dim(axis + 2));
      if (mode.ends_with("linear")) {
        positions.push_back(along.padded(along.position));
      } else {
        taps.push_back(mode == "nearest" ? along.nearest() : along.cubic());
      }
    }
    return taps.empty() ? sample(x, positions) : blend(x, {0, 1}, {}, taps, joined(dimsOf(x, 0, 2), size));
  };
  return cast(mode == "nearest" ? interpolate() : continuous(call.g, interpolate), given.dtype());
}

Outputs affineGrid(Call& call) {
  const Shape size = call.countsIn(call.input(1));
  const int64_t rank = std::ssize(size) - 2;
  if (rank < 1)
    fail("size has {} values, but needs the batch, the channels and the image's axes", size.size());
  const Val theta = promoted(expectShape(call.input(0), {size[0], rank, rank + 1}, "theta"));
  const Shape column = joined(joined({size[0]}, Shape(rank, 1)), {rank});
  const auto coefficients = [&](int64_t index) { return reshape(pick(theta, 2, index), column); };
  Val grid = coefficients(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Val extent = number(call.g, size[axis + 2], theta.dtype());
    const Val twice = positions(call.g, size[axis + 2], axis, rank + 1, theta.dtype()) * 2;
    const Val coordinate = (twice + 1 - extent) / (call.flag("align_corners") ? max(extent - 1, 1) : extent);
    grid = grid + coordinate * coefficients(rank - 1 - axis);
  }
  return cast(grid, call.input(0).dtype());
}

// Samples the input into columns, which the weights multiply.
Outputs deformConv(Call& call) {
  const Val x = promoted(call.inputOfRank(0, 3, 2 + kMaxSampledAxes));
  const Val weight = promoted(call.input(1));
  const Window window = windowOf(call, dimsOf(x, 2), kernelOf(call, weight));
  const int64_t groups = call.positive("group", 1);
  const int64_t offsetGroups = call.positive("offset_group", 1);
  const int rank = window.rank();
  const Expr outputs = product(window.size);
  const Shape sampled = {x.dim(0), offsetGroups, x.dim(1) / offsetGroups, window.taps(), outputs};
  const Val offsets =
      reshape(promoted(call.input(2)), {x.dim(0), offsetGroups, 1, window.taps(), rank, outputs});
  Val columns = continuous(call.g, [&] {
    std::vector<Taps> taps;
    for (int axis = 0; axis < rank; ++axis) {
      const Val regular =
          broadcast(tapPositions(call.g, window, axis), joined(window.size, toShape(window.filter)));
      taps.push_back(linearTaps(pick(offsets, 4, axis) +
                                cast(swapLastAxes(reshape(regular, {outputs, window.taps()})), x.dtype())));
    }
    return blend(splitAxis(x, 1, {offsetGroups, sampled[2]}), {0, 1, 2}, {}, taps, sampled);
  });
  if (call.has(4)) columns = columns * reshape(promoted(call.input(4)), withDim(sampled, 2, 1));
  const Expr depth = product(dimsOf(weight, 1));
  const Val y = matmul(reshape(weight, {groups, weight.dim(0) / groups, depth}),
                       reshape(columns, {x.dim(0), groups, depth, outputs}));
  return cast(addBias(reshape(y, joined({x.dim(0), weight.dim(0)}, window.size)), promoted(call.optional(3))),
              call.input(0).dtype());
}

// Where the bins of each region are sampled along one axis. All is laid out as [region, channel, bin y, bin
// x, sample y, sample x]. Every region gets as many samples as the one that needs most, and ignores the rest.
struct RoiAxis {
  RoiAxis(Call& call, Val rois, int axis, Expr extent) {
    const bool halfPixel =
        call.opset >= 16 &&
        call.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == "half_pixel";
    const auto edge = [&](int column) {
      return alongAxis(pick(rois, 1, column), 0, 6) * call.real("spatial_scale", 1) - (halfPixel ? 0.5 : 0);
    };
    bins = call.positive(axis == 0 ? "output_height" : "output_width", 1);
    const Val start = edge(1 - axis);
    const Val length = halfPixel ? edge(3 - axis) - start : max(edge(3 - axis) - start, 1);
    const Val binSize = length / static_cast<double>(bins);
    const bool adapts = call.integer("sampling_ratio", 0) == 0;
    count = adapts ? max(ceil(binSize), 0) : number(call.g, call.positive("sampling_ratio"), rois.dtype());
    samples = call.countIn(max(cast(reduce(count, firstAxes(count.rank()), Reducer::Max), DType::I64), 1));
    const Val sample = positions(call.g, samples, 4 + axis, 6, rois.dtype());
    const Val position = start + positions(call.g, bins, 2 + axis, 6, rois.dtype()) * binSize +
                         (sample + 0.5) * binSize / max(count, 1);
    const Val size = number(call.g, extent, rois.dtype());
    used = sample < count;
    taps = linearTaps(clamp(position, 0, size - 1));
    for (Tap& tap : taps) tap.weight = select((position < -1) | (position > size), 0, tap.weight);
  }

  int64_t bins;
  Expr samples;
  Val count, used;
  Taps taps;
};

Outputs roiAlign(Call& call) {
  const Val x = promoted(call.input(0, 4));
  const Val images = call.input(2, 1);
  const Val rois = promoted(expectShape(call.input(1), {images.dim(0), 4}, "rois"));
  const RoiAxis rows(call, rois, 0, x.dim(2));
  const RoiAxis columns(call, rois, 1, x.dim(3));
  const bool averages = call.choice("mode", {"avg", "max"}) == "avg";
  const Shape shape = {images.dim(0), x.dim(1), rows.bins, columns.bins, rows.samples, columns.samples};
  const Val values = blend(x, {kIndexed, 1}, {alongAxis(images, 0, 6)}, {rows.taps, columns.taps}, shape,
                           averages ? Op::Add : Op::Max);
  const Val count = rows.count * columns.count;
  const Val total = reduce(select(rows.used & columns.used, values, averages ? 0 : -INFINITY), {4, 5},
                           averages ? Reducer::Sum : Reducer::Max);
  return cast(squeeze(select(count > 0, averages ? total / count : total, 0), {4, 5}), call.input(0).dtype());
}

// The maximum over a rectangle is the maximum over its rows of the maxima over its columns.
Outputs maxRoiPool(Call& call) {
  const Val rois = promoted(expectShape(call.input(1), {call.input(1, 2).dim(0), 5}, "rois"));
  const Ints bins = call.intsFrom("pooled_shape", 2, 1);
  Val y = take(call.input(0, 4), cast(pick(rois, 1, 0), DType::I64), 0);
  for (const int axis : {1, 0}) {
    const auto edge = [&](int column) {
      const Val scaled = alongAxis(pick(rois, 1, column), 0, 5) * call.real("spatial_scale", 1);
      return select(scaled < 0, ceil(scaled - 0.5), floor(scaled + 0.5));
    };
    const Val start = edge(2 - axis);
    const Val binSize = max(edge(4 - axis) - start + 1, 1) / static_cast<double>(bins[axis]);
    const Val bin = positions(call.g, bins[axis], axis + 2, 5, rois.dtype());
    const Val offset = positions(call.g, y.dim(axis + 2), axis + 3, 5, rois.dtype()) - start;
    const Val inBin = (offset >= floor(bin * binSize)) & (offset < ceil((bin + 1) * binSize));
    y = squeeze(reduce(select(inBin, unsqueeze(y, axis + 2), -INFINITY), {axis + 3}, Reducer::Max),
                {axis + 3});
  }
  return select(eq(y, -INFINITY), 0, y);
}

}  // namespace

OnnxOps samplingOps() {
  return {
      {"AffineGrid", 20, affineGrid},
      {"DeformConv", 19, deformConv, "Up to four spatial axes."},
      {"GridSample", 16, gridSample, "Up to four spatial axes."},
      {"MaxRoiPool", 1, maxRoiPool},
      {"RoiAlign", 10, roiAlign},
  };
}

}  // namespace kiln::frontend
