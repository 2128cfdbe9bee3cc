// Ops that read or write at indices that a tensor holds.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

// The first of the indices, if they are known to count up from it without crossing zero.
std::optional<Expr> startOfRun(Call& call, Val indices) {
  if (!isInteger(indices.dtype()) || indices->type.size() == 0) return std::nullopt;
  const std::optional<Tensor> known = call.known(indices);
  if (!known) {
    const auto sizes = call.scope.region().facts.symbolicSizesIn(indices.value());
    return sizes && sizes->size() == 1 ? std::optional(sizes->front()) : std::nullopt;
  }
  const int64_t first = known->getInt(0);
  if (first < INT32_MIN || first > INT32_MAX || (first < 0 && first + known->size() > 0)) return std::nullopt;
  for (int64_t i = 1; i < known->size(); ++i) {
    if (known->getInt(i) != first + i) return std::nullopt;
  }
  return first;
}

Outputs gatherOp(Call& call) {
  const Val data = call.input(0);
  const Val indices = call.input(1);
  const int64_t axis = call.axis(data.rank(), 0);
  const std::optional<Expr> first = startOfRun(call, indices);
  if (!first) return take(data, indices, axis);
  const Expr count = indices->type.size();
  const Expr start = select(*first < 0, *first + data.dim(axis), *first);
  call.g.require(start >= 0 && start + count <= data.dim(axis),
                 "an index is out of range: {} on an axis of size {}",
                 {select(*first < 0, *first, *first + count - 1), data.dim(axis)});
  return splitAxis(sliceAxis(data, axis, start, count), axis, indices.shape());
}

// The operands of a core gather or scatter for index tuples that lie along the last axis of `indices`.
struct Tuples {
  Tuples(Call& call, Val data, Val indices, int64_t batchDims) {
    if (!indices.dim(-1).isConst()) call.needConstant(indices, "the length of an index tuple");
    const int64_t length = indices.dim(-1).value();
    if (batchDims < 0 || batchDims >= indices.rank() || batchDims + length > data.rank()) {
      fail("indices {} with {} batch dims do not fit data {}", toString(indices.shape()), batchDims,
           toString(data.shape()));
    }
    const Shape leading = dimsOf(indices, 0, indices.rank() - 1);
    const Shape trailing = dimsOf(data, batchDims + length);
    shape = joined(leading, trailing);
    from = joined(joined(firstAxes(batchDims), Ints(length, kIndexed)),
                  axesBetween(std::ssize(leading), std::ssize(shape)));
    for (int64_t i = 0; i < length; ++i) {
      parts.push_back(
          reshape(sliceAxis(indices, indices.rank() - 1, i, 1), joined(leading, Shape(trailing.size(), 1))));
    }
  }

  Vals parts;
  Ints from;
  Shape shape;
};

Outputs gatherNd(Call& call) {
  const Tuples tuples(call, call.input(0), call.inputOfRank(1, 1), call.integer("batch_dims", 0));
  return gather(call.input(0), tuples.parts, tuples.from, tuples.shape);
}

// Into the first input, by the node's reduction.
Val scatterInto(Call& call, Val updates, const Vals& indices, const Ints& from) {
  const Val data = call.input(0);
  const std::string name = call.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name == "none") return scatter(data, updates, indices, from);
  if (name != "mean") {
    const Reducer reducer = name == "add"   ? Reducer::Sum
                            : name == "mul" ? Reducer::Product
                            : name == "max" ? Reducer::Max
                                            : Reducer::Min;
    return scatter(data, updates, indices, from, reducer);
  }
  const DType wide = isFloat(data.dtype())       ? computeType(data.dtype())
                     : isSignedInt(data.dtype()) ? DType::I64
                                                 : DType::U64;
  const auto total = [&](Val start, Val terms) { return scatter(start, terms, indices, from, Reducer::Sum); };
  const Val ones = filled(call.g, wide, updates.shape(), 1);
  const Val counts = total(filled(call.g, wide, data.shape(), 1), ones);
  const Val wideUpdates = cast(updates, wide);
  const Val sums = total(cast(data, wide), wideUpdates);
  return cast((isFloat(wide) ? sums : sums - floorMod(sums, counts)) / counts, data.dtype());
}

Outputs scatterNd(Call& call) {
  const Tuples tuples(call, call.input(0), call.inputOfRank(1, 1), 0);
  const Val updates = expectShape(call.input(2), tuples.shape, "the tensor of updates");
  return scatterInto(call, updates, tuples.parts, tuples.from);
}

Outputs scatterElements(Call& call) {
  const Val data = call.input(0);
  const Val indices = call.input(1, data.rank());
  Ints from = firstAxes(data.rank());
  from[call.axis(data.rank(), 0)] = kIndexed;
  const Val updates = expectShape(call.input(2), indices.shape(), "the tensor of updates");
  return scatterInto(call, updates, {indices}, from);
}

Outputs tensorScatter(Call& call) {
  const Val cache = call.inputOfRank(0, 2);
  const int64_t axis = call.axis(cache.rank(), -2);
  const Expr length = call.input(1, cache.rank()).dim(axis);
  const Val update = expectShape(call.input(1), withDim(cache.shape(), axis, length), "the update");
  Val at = positions(call.g, length, axis, cache.rank());
  if (call.has(2)) at = at + alongAxis(call.input(2, 1), 0, cache.rank());
  if (call.choice("mode", {"linear", "circular"}) == "circular")
    at = floorMod(at, number(call.g, cache.dim(axis)));
  Ints from = firstAxes(cache.rank());
  from[axis] = kIndexed;
  return scatter(cache, update, {at}, from);
}

Outputs reverseSequence(Call& call) {
  const Val x = call.inputOfRank(0, 2);
  const int64_t batchAxis = normalizedAxis(call.integer("batch_axis", 1), 2);
  const int64_t timeAxis = normalizedAxis(call.integer("time_axis", 0), 2);
  if (batchAxis == timeAxis) fail("batch_axis and time_axis must differ");
  const Val step = positions(call.g, x.dim(timeAxis), timeAxis, x.rank());
  const Val length = alongAxis(cast(call.input(1, 1), DType::I64), batchAxis, x.rank());
  return takeAlong(x, broadcast(select(step < length, length - 1 - step, step), x.shape()), timeAxis);
}

}  // namespace

OnnxOps indexingOps() {
  return {
      {"Gather", 1, gatherOp},
      {"GatherElements", 11,
       [](Call& call) {
         return takeAlong(call.input(0), call.input(1), call.axis(call.input(0).rank(), 0));
       }},
      {"GatherND", 11, gatherNd},
      {"ReverseSequence", 10, reverseSequence},
      {"Scatter", 9, scatterElements},
      {"ScatterElements", 11, scatterElements},
      {"ScatterND", 11, scatterNd},
      {"TensorScatter", 24, tensorScatter},
  };
}

}  // namespace kiln::frontend
