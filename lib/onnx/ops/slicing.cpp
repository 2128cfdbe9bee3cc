// Ops that cut, join and pad.
#include "lib/onnx/limits.h"
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

struct Span {
  Expr start, size;
};

bool isExtreme(Expr bound) { return bound.isConst() && std::abs(bound.value()) > kMaxSize << 16; }

// A bound of a slice, counted from the front and held within low..high.
Expr boundWithin(Expr bound, Expr extent, Expr low, Expr high) {
  if (isExtreme(bound)) return bound.value() > 0 ? high : low;
  return select(bound < 0, min(max(bound + extent, low), high), min(max(bound, 0), high));
}

// Only the clamps that can change the result, so that the size names the extent as seldom as it can.
Span forwardSpan(Expr start, Expr end, Expr extent) {
  const Expr last =
      isExtreme(end) ? (end.value() > 0 ? extent : 0) : select(end < 0, end + extent, min(end, extent));
  const Expr first = boundWithin(start, extent, 0, extent);
  if (!start.isConst() || isExtreme(start)) return {first, max(last - first, 0)};
  // An empty slice reads nothing, so its start may lie beyond the end.
  if (start.value() >= 0) return {start, max(last - start, 0)};
  return {first, max(min(last - (extent + start), last), 0)};
}

Span spanOf(Expr start, Expr end, Expr step, Expr extent) {
  const auto forward = [&] {
    const Span span = forwardSpan(start, end, extent);
    return Span{span.start, ceilDiv(span.size, max(step, 1))};
  };
  const auto backward = [&] {
    const Expr first = boundWithin(start, extent, 0, extent - 1);
    const Expr length = min(max(first - boundWithin(end, extent, -1, extent - 1), 0), extent);
    return Span{first, ceilDiv(length, max(-step, 1))};
  };
  if (step.isConst()) return step.value() > 0 ? forward() : backward();
  return {select(step > 0, forward().start, backward().start),
          select(step > 0, forward().size, backward().size)};
}

Outputs sliceOp(Call& call) {
  const Val x = call.input(0);
  const auto list = [&](std::string_view name, int input) {
    return call.integersIn(call.opset >= 10 ? call.input(input) : [&] {
      const Ints values = call.ints(name);
      return call.g.dims(toShape(values), {std::ssize(values)});
    }());
  };
  const Exprs starts = list("starts", 1);
  const Exprs ends = list("ends", 2);
  const Ints axes =
      normalizedAxes(call.movedInts("axes", 3, 10).value_or(firstAxes(std::ssize(starts))), x.rank());
  const Exprs steps = call.has(4) ? list("steps", 4) : Exprs(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail("starts, ends, axes and steps must be equally long");
  }
  Exprs firsts(x.rank(), 0);
  Exprs strides(x.rank(), 1);
  Shape shape = x.shape();
  for (size_t i = 0; i < axes.size(); ++i) {
    call.g.require(!eq(steps[i], 0), "a slice's step must not be 0");
    const Expr step = kiln::clamp(steps[i], -kMaxSize, kMaxSize);
    const Span span = spanOf(starts[i], ends[i], step, x.dim(axes[i]));
    firsts[axes[i]] = abbreviated(span.start);
    shape[axes[i]] = abbreviated(span.size);
    if (span.size != 1) strides[axes[i]] = step;
  }
  return slice(x, firsts, strides, shape);
}

Exprs splitSizes(Call& call, Expr extent) {
  if (call.has("split") && call.opset < 13) return toShape(call.intsFrom("split", call.outputCount(), 0));
  if (call.has(1) && call.input(1)->type.size() != 0) return call.countsIn(call.input(1));
  const int64_t parts = call.positive("num_outputs", call.outputCount());
  if (parts != call.outputCount())
    fail("num_outputs is {}, but the node has {} outputs", parts, call.outputCount());
  if (call.opset < 18) return Exprs(parts, abbreviated(extent / parts));
  const Expr chunk = ceilDiv(extent, parts);
  Exprs sizes;
  for (int64_t i = 0; i < parts; ++i) sizes.push_back(abbreviated(kiln::clamp(extent - chunk * i, 0, chunk)));
  return sizes;
}

Outputs splitOp(Call& call) {
  const Val x = call.input(0);
  const int64_t axis = call.axis(x.rank(), 0);
  return splitInto(x, axis, splitSizes(call, x.dim(axis)));
}

Outputs concatOp(Call& call) {
  Vals parts = call.inputs();
  // PyTorch lets an empty vector stand for an empty tensor of any rank.
  const auto isEmptyVector = [](Val x) { return x.shape() == Shape{0}; };
  if (!std::ranges::all_of(parts, isEmptyVector)) std::erase_if(parts, isEmptyVector);
  return concat(parts, call.axis(parts[0].rank()));
}

// Padding that repeats the data is a gather. It crops first.
Val padByRepeating(Val x, int64_t axis, Expr before, Expr after, const std::string& mode) {
  GraphBuilder& g = x.builder();
  const Expr extent = x.dim(axis) + min(before, 0) + min(after, 0);
  const Expr padded = x.dim(axis) + before + after;
  g.require(extent > 0 || (eq(extent, 0) && eq(padded, 0)), "there is nothing to repeat along axis {}",
            {axis});
  const Val position = positions(g, abbreviated(max(padded, 0))) - number(g, max(before, 0));
  const Val last = number(g, extent - 1);
  const auto source = [&] {
    if (mode == "edge") return clamp(position, 0, last);
    if (mode == "wrap") return floorMod(position, last + 1);
    return last - abs(abs(position) % max(last * 2, 1) - last);
  };
  return take(x, source() + number(g, max(-before, 0)), axis);
}

Outputs padOp(Call& call) {
  Val x = call.input(0);
  const std::string mode = call.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Exprs amounts = call.opset < 11 ? toShape(call.ints("pads")) : call.integersIn(call.input(1));
  const Ints axes = call.has(3) ? normalizedAxes(call.constantInts(call.input(3), "the axes"), x.rank())
                                : firstAxes(x.rank());
  if (amounts.size() != 2 * axes.size()) fail("there are {} pads for {} axes", amounts.size(), axes.size());
  const bool hasFill = call.has(2) && call.input(2)->type.size() != 0;
  const Val fill =
      hasFill ? call.scalar(2) : call.g.scalar(x.dtype(), call.opset < 11 ? call.real("value", 0) : 0);
  Exprs before(x.rank(), 0);
  Exprs after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = amounts[i];
    after[axes[i]] = amounts[i + axes.size()];
  }
  if (mode == "constant") return pad(x, fill, before, after);
  for (const int64_t axis : axes) {
    if (before[axis] != 0 || after[axis] != 0) x = padByRepeating(x, axis, before[axis], after[axis], mode);
  }
  return x;
}

Outputs centerCropPad(Call& call) {
  Val x = call.input(0);
  const Ints axes = normalizedAxes(call.ints("axes", firstAxes(x.rank())), x.rank());
  const Exprs sizes = call.countsIn(call.input(1));
  if (sizes.size() != axes.size()) fail("there are {} sizes for {} axes", sizes.size(), axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr growth = sizes[i] - x.dim(axes[i]);
    const Expr before = select(growth < 0, -(-growth / 2), growth / 2);
    x = padAxis(x, axes[i], before, growth - before);
  }
  return x;
}

Outputs trilu(Call& call) {
  const Val x = call.inputOfRank(0, 2);
  const Val diagonal = positions(call.g, x.dim(-1)) - positions(call.g, x.dim(-2), 0, 2);
  const Val k = call.has(1) ? call.scalar(1) : number(call.g, 0);
  return select(call.flag("upper", true) ? diagonal >= k : diagonal <= k, x, 0);
}

}  // namespace

Vals splitInto(Val x, int64_t axis, const Exprs& sizes) {
  Vals parts;
  Expr total = 0;
  for (const Expr size : sizes) total = abbreviated(total + size);
  x.builder().require(eq(total, x.dim(axis)), "the parts add up to {}, but the axis has size {}",
                      {total, x.dim(axis)});
  Expr start = 0;
  for (const Expr size : sizes) {
    parts.push_back(sliceAxis(x, axis, start, size));
    start = abbreviated(start + size);
  }
  return parts;
}

OnnxOps slicingOps() {
  return {
      {"CenterCropPad", 18, centerCropPad},    {"Concat", 1, concatOp}, {"Pad", 2, padOp, "Constant axes."},
      {"Slice", 1, sliceOp, "Constant axes."}, {"Split", 2, splitOp},   {"Trilu", 14, trilu},
  };
}

}  // namespace kiln::frontend
