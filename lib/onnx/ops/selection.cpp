// Ops that sort, count or keep elements by their values. Most have an output whose size depends on the data.
#include "lib/onnx/limits.h"
#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

// A vector of `length` zeros, with `values` added at `indices`.
Val addedAt(Expr length, Val indices, Val values) {
  const Val zeros = filled(indices.builder(), values.dtype(), {length}, 0);
  return scatter(zeros, broadcast(values, indices.shape()), {indices}, {kIndexed}, Reducer::Sum);
}

Val inverseOf(Val permutation) {
  return addedAt(permutation.dim(0), permutation, positions(permutation.builder(), permutation.dim(0)));
}

// The flat positions of the true elements. Each goes to the place that a running count gives it.
Val truePositions(Call& call, Val mask) {
  const Expr size = mask->type.size();
  const Val flags = cast(reshape(mask, {size}), DType::I64);
  const Val total = sum(flags, {0});
  const Range range{0, std::min(size->range.max, kMaxSize)};
  const Expr count = call.known(total) ? call.countIn(total)
                                       : readDim(total, "selected", range, (typicalValue(size) + 1) / 2);
  return sliceAxis(addedAt(size, cumulate(flags, 0, Reducer::Sum, true), flags * positions(call.g, size)), 0,
                   0, count);
}

// The index in `shape` of each flat position, one vector for each axis.
Vals coordinatesOf(Val flat, const Shape& shape) {
  Vals coordinates(shape.size());
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    const Val extent = number(flat.builder(), shape[axis]);
    coordinates[axis] = axis == 0 ? flat : flat % extent;
    flat = flat / extent;
  }
  return coordinates;
}

Outputs nonZero(Call& call) {
  const Val x = call.input(0);
  const Val flat = truePositions(call, cast(x, DType::Bool));
  return x.rank() == 0 ? filled(call.g, DType::I64, {0, flat.dim(0)}, 0)
                       : stack(coordinatesOf(flat, x.shape()), 0);
}

Outputs compress(Call& call) {
  const Val x = call.input(0);
  const Val kept = truePositions(call, cast(call.input(1, 1), DType::Bool));
  return call.has("axis") ? take(x, kept, call.axis(x.rank())) : take(reshape(x, {x->type.size()}), kept, 0);
}

Outputs topK(Call& call) {
  const Val x = call.input(0);
  const int64_t axis = call.axis(x.rank(), -1);
  const Expr count = call.opset < 10 ? call.positive("k") : call.countIn(call.input(1));
  call.ignore("sorted");
  const Val indices = argSort(x, axis, count, call.flag("largest", true));
  return Vals{takeAlong(x, indices, axis), indices};
}

// The order that sorts the rows of a matrix: a stable sort by each column, from the last.
Val lexicographicOrder(Call& call, Val rows) {
  const Expr count = rows.dim(0);
  const Expr columns = rows.dim(1);
  if (columns == 1) return argSort(reshape(rows, {count}), 0, count, false);
  return repeat(call.scope.region(), columns, {positions(call.g, count)},
                [&](Region& body, Expr step, const Vals& order) {
                  const Val keys = take(pick(body.bring(rows), 1, columns - 1 - step), order[0], 0);
                  return Vals{take(order[0], argSort(keys, 0, count, false), 0)};
                })[0];
}

Outputs unique(Call& call) {
  const Val x = call.has("axis") ? call.input(0) : reshape(call.input(0), {call.input(0)->type.size()});
  const int64_t axis = call.axis(x.rank(), 0);
  const Val rows = mergeAxes(moveAxis(x, axis, 0), 1, x.rank());
  const Val order = lexicographicOrder(call, rows);
  const Val sorted = take(rows, order, 0);
  const Val differs = squeeze(reduce(!eq(sorted, padAxis(sorted, 0, 1, -1)), {1}, Reducer::Max), {1});
  const Val startsGroup = differs | eq(positions(call.g, rows.dim(0)), 0);
  Val firsts = take(order, truePositions(call, startsGroup), 0);
  Val groups = take(cumulate(cast(startsGroup, DType::I64), 0, Reducer::Sum) - 1, inverseOf(order), 0);
  if (!call.flag("sorted", true)) {
    const Val byAppearance = argSort(firsts, 0, firsts.dim(0), false);
    firsts = take(firsts, byAppearance, 0);
    groups = take(inverseOf(byAppearance), groups, 0);
  }
  return Vals{take(x, firsts, axis), firsts, groups, addedAt(firsts.dim(0), groups, number(call.g, 1))};
}

// Boxes as (low0, low1, high0, high1).
Val cornersOf(Val boxes, bool centered) {
  const Val first = sliceAxis(boxes, 2, 0, 2);
  const Val second = sliceAxis(boxes, 2, 2, 2);
  if (centered) return concat({first - second / 2, first + second / 2}, 2);
  return concat({min(first, second), max(first, second)}, 2);
}

Outputs nonMaxSuppression(Call& call) {
  const Val scores = call.input(1, 3);
  const Val boxes = expectShape(call.input(0), {scores.dim(0), scores.dim(2), 4}, "the tensor of boxes");
  const Val order = argSort(scores, 2, scores.dim(2), true);
  const Val sorted = gather(cornersOf(boxes, call.flag("center_point_box")), {unsqueeze(order, 3)},
                            {0, kIndexed, 3}, joined(scores.shape(), {4}));
  const Val candidates = call.has(4) ? takeAlong(scores, order, 2) > call.scalar(4)
                                     : filled(call.g, DType::Bool, scores.shape(), 1);
  const Val kept =
      suppress(sorted, candidates, call.has(3) ? call.scalar(3) : call.g.scalar(boxes.dtype(), 0));
  const Val limit = call.has(2) ? call.scalar(2) : number(call.g, 0);
  const Val flat = truePositions(call, kept & (cumulate(cast(kept, DType::I64), 2, Reducer::Sum) <= limit));
  Vals columns = coordinatesOf(flat, scores.shape());
  columns[2] = take(mergeAxes(order, 0, 3), flat, 0);
  return stack(columns, 1);
}

// How often each of `grams` [count, n] occurs in each row, with its items `stride` apart.
Val countGrams(Val rows, Val grams, int64_t stride) {
  const int64_t n = grams.dim(1).value();
  const Expr starts = max(rows.dim(1) - (n - 1) * stride, 0);
  Val matches = rows.builder().scalar(DType::Bool, 1);
  for (int64_t i = 0; i < n; ++i)
    matches = matches & eq(unsqueeze(sliceAxis(rows, 1, i * stride, starts), 2), pick(grams, 1, i));
  return squeeze(sum(cast(matches, DType::F32), {1}), {1});
}

// [rows, grams]: the count of each n-gram of the pool, in the pool's order.
Val countPool(Call& call, Val rows) {
  const Ints pool = call.ints("pool_int64s");
  const Val items = call.g.constant(Tensor::ofInts(DType::I64, {std::ssize(pool)}, pool));
  const Ints bounds = joined(call.ints("ngram_counts"), {std::ssize(pool)});
  const int64_t skips = call.integer("max_skip_count");
  if (bounds.size() < 2 || bounds[0] < 0 || !std::ranges::is_sorted(bounds))
    fail("ngram_counts does not fit the pool");
  if (skips > kMaxListLength) fail("max_skip_count passes Kiln's limit of {}", kMaxListLength);
  const int64_t shortest = call.positive("min_gram_length");
  const int64_t longest = call.positive("max_gram_length");
  Vals counts;
  for (int64_t n = 1; n < std::ssize(bounds); ++n) {
    const int64_t length = bounds[n] - bounds[n - 1];
    const Val grams = reshape(sliceAxis(items, 0, bounds[n - 1], length), {length / n, n});
    Val& total = counts.emplace_back(filled(call.g, DType::F32, {rows.dim(0), length / n}, 0));
    if (n < shortest || n > longest) continue;
    for (int64_t skip = 0; skip <= (n == 1 ? 0 : skips); ++skip)
      total = total + countGrams(rows, grams, skip + 1);
  }
  return concat(counts, 1);
}

Outputs tfIdfVectorizer(Call& call) {
  if (call.has("pool_strings")) fail("strings are not supported");
  const Val x = cast(call.inputOfRank(0, 1, 2), DType::I64);
  const Val counts = countPool(call, x.rank() == 1 ? unsqueeze(x, 0) : x);
  const Ints places = call.intsFrom("ngram_indexes", counts.dim(1).value(), 0);
  const int64_t width = places.empty() ? 0 : std::ranges::max(places) + 1;
  const Val indices = call.g.constant(Tensor::ofInts(DType::I64, {std::ssize(places)}, places));
  Val y = scatter(filled(call.g, DType::F32, {counts.dim(0), width}, 0), counts, {indices}, {0, kIndexed},
                  Reducer::Sum);
  const std::string mode = call.choice("mode", {"TF", "IDF", "TFIDF"});
  const Reals weights = call.reals("weights", Reals());
  if (mode == "IDF") y = min(y, 1);
  if (mode != "TF" && !weights.empty())
    y = y * call.g.constant(Tensor::ofDoubles(DType::F32, {std::ssize(weights)}, weights));
  return x.rank() == 1 ? squeeze(y, {0}) : y;
}

}  // namespace

OnnxOps selectionOps() {
  return {
      {"Compress", 9, compress}, {"NonMaxSuppression", 10, nonMaxSuppression},
      {"NonZero", 9, nonZero},   {"TfIdfVectorizer", 9, tfIdfVectorizer, "Integers only."},
      {"TopK", 1, topK},         {"Unique", 11, unique},
  };
}

}  // namespace kiln::frontend
