// Pools. A core pool's window covers every axis; ONNX's leaves out the first two.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Ints poolKernel(Call& call, Val x) {
  call.ints("kernel_shape");  // It has no default.
  return call.intsFrom("kernel_shape", x.rank() - 2, 1);
}

PaddedWindow poolWindow(Call& call, Val x) {
  call.inputOfRank(0, 3);
  return windowOf(call, dimsOf(x, 2), poolKernel(call, x), call.flag("ceil_mode"));
}

Val poolSpace(Val x, const Window& window, Reducer reducer) {
  return pool(
      x,
      {joined({1, 1}, window.filter), joined({1, 1}, window.strides), joined({1, 1}, window.dilations),
       joined({0, 0}, window.pads), joined(dimsOf(x, 0, 2), window.size)},
      reducer);
}

// How many taps of each window count: those in the input and, under `withPadding`, those in its padding.
Val tapCounts(Val x, PaddedWindow window, bool withPadding) {
  Shape covered = {1, 1};
  bool allWhole = true;
  for (int axis = 0; axis < window.rank(); ++axis) {
    covered.push_back(x.dim(axis + 2) + (withPadding ? window.pads[axis] + window.endPads[axis] : 0));
    if (withPadding) window.pads[axis] = 0;
    const Expr lastTap = window.source(axis, window.size[axis] - 1, window.filter[axis] - 1);
    allWhole = allWhole && window.pads[axis] == 0 && (lastTap < covered.back()) == true;
  }
  if (allWhole) return number(x.builder(), window.taps(), x.dtype());
  return poolSpace(filled(x.builder(), x.dtype(), covered, 1), window, Reducer::Sum);
}

// The flat position in x of the first tap of each window that holds the window's maximum.
Val positionsOfMaxima(Val x, Val maxima, const Window& window, bool columnMajor) {
  GraphBuilder& g = x.builder();
  const int rank = window.rank();
  const Shape shape = joined(maxima.shape(), toShape(window.filter));
  Vals indices;
  Val inside = g.scalar(DType::Bool, 1);
  Val offset = number(g, 0);
  for (int axis = 0; axis < rank; ++axis) {
    const Val at = tapPositions(g, window, axis);
    indices.push_back(clamp(at, 0, number(g, x.dim(axis + 2) - 1)));
    inside = inside & eq(at, indices.back());
    offset = offset + at * number(g, product(columnMajor ? dimsOf(x, 2, axis + 2) : dimsOf(x, axis + 3)));
  }
  const Val taps = gather(x, indices, joined({0, 1}, Ints(rank, kIndexed)), shape);
  const Val wins = inside & (eq(taps, reshape(maxima, joined(maxima.shape(), Shape(rank, 1)))) | isNan(taps));
  const auto rows = [&](Val each) { return mergeAxes(broadcast(each, shape), x.rank(), x.rank() + rank); };
  const Val first = argReduce(rows(cast(wins, DType::I32)), x.rank(), Reducer::Max, false);
  const Val plane =
      positions(g, x.dim(0), 0, x.rank()) * number(g, x.dim(1)) + positions(g, x.dim(1), 1, x.rank());
  return squeeze(takeAlong(rows(offset), first, x.rank()), {x.rank()}) +
         plane * number(g, product(dimsOf(x, 2)));
}

Outputs maxPool(Call& call) {
  const Window window = poolWindow(call, call.input(0));
  const Val maxima = poolSpace(call.input(0), window, Reducer::Max);
  const bool columnMajor = call.flag("storage_order");
  if (!call.wants(1)) return maxima;
  return Vals{maxima, positionsOfMaxima(call.input(0), maxima, window, columnMajor)};
}

// The p-norm, given a way to sum.
Val lpNorm(Call& call, const std::function<Val(Val)>& total) {
  const Val x = promoted(call.inputOfRank(0, 3));
  const auto p = static_cast<double>(call.positive("p", 2));
  const Val norm = p == 1 ? total(abs(x)) : p == 2 ? sqrt(total(x * x)) : pow(total(pow(abs(x), p)), 1 / p);
  return cast(norm, call.input(0).dtype());
}

Outputs lpPool(Call& call) {
  return lpNorm(call, [&](Val x) { return poolSpace(x, poolWindow(call, call.input(0)), Reducer::Sum); });
}

Ints spatialAxes(Call& call) { return axesBetween(2, call.inputOfRank(0, 2).rank()); }

Outputs maxUnpool(Call& call) {
  const Val x = call.inputOfRank(0, 3);
  const Ints kernel = poolKernel(call, x);
  const Ints strides = call.intsFrom("strides", kernel.size(), 1);
  const Ints pads = call.intsFrom("pads", 2 * kernel.size(), 0);
  Shape shape = dimsOf(x, 0, 2);
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    shape.push_back(max(
        (x.dim(axis + 2) - 1) * strides[axis] + kernel[axis] - pads[axis] - pads[axis + kernel.size()], 0));
  }
  const Shape wanted = call.has(2) ? call.countsIn(call.input(2)) : shape;
  if (wanted.size() != shape.size())
    fail("output_shape has {} sizes for {} axes", wanted.size(), shape.size());
  const Val indices = expectShape(call.input(1), x.shape(), "the tensor of indices");
  return reshape(scatter(filled(call.g, x.dtype(), {product(wanted)}, 0), x, {indices}, {kIndexed}), wanted);
}

}  // namespace

Val averagePool(Call& call, Val x) {
  const PaddedWindow window = poolWindow(call, x);
  const Val wide = promoted(x);
  const Val share = 1 / tapCounts(wide, window, call.flag("count_include_pad"));
  return cast(poolSpace(wide, window, Reducer::Sum) * share, x.dtype());
}

OnnxOps poolingOps() {
  return {
      {"AveragePool", 1, [](Call& call) { return averagePool(call, call.input(0)); }},
      {"GlobalAveragePool", 1, [](Call& call) { return mean(call.input(0), spatialAxes(call)); }},
      {"GlobalLpPool", 2,
       [](Call& call) { return lpNorm(call, [&](Val x) { return sum(x, spatialAxes(call)); }); }},
      {"GlobalMaxPool", 1, [](Call& call) { return reduce(call.input(0), spatialAxes(call), Reducer::Max); }},
      {"LpPool", 2, lpPool},
      {"MaxPool", 1, maxPool},
      {"MaxUnpool", 9, maxUnpool,
       "Computed indices count in `output_shape`. Given ones count in the default shape, which is then "
       "padded."},
  };
}

}  // namespace kiln::frontend
