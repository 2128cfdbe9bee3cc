#include "backends/gpu/schedules/tile_transform.h"

#include <algorithm>

#include "backends/gpu/intrinsics.h"
#include "lib/kernel/knobs.h"
#include "lib/kernel/winograd_transform.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kMostValuesInRegisters = 64;
constexpr int kThreadsUnsliced = 128;

/// The axis whose slices go to different threads, or -1.
int64_t slicedAxis(const Ints& points) {
  if (elementCount(points) <= kMostValuesInRegisters) return -1;
  return std::ranges::find_if(points, [](int64_t count) { return count > 1; }) - points.begin();
}

/// A row-major array of values in one thread.
struct Values {
  Ints extents;
  Exprs elements;

  void transform(int64_t axis, const Matrix& matrix) {
    const int64_t inner = elementCount({extents.begin() + axis + 1, extents.end()});
    const int64_t before = extents[axis], after = std::ssize(matrix), lines = std::ssize(elements) / before;
    if (before == 1) return;
    Exprs results(lines * after);
    for (int64_t line = 0; line < lines; ++line) {
      Exprs inputs;
      for (int64_t i = 0; i < before; ++i)
        inputs.push_back(elements[(line / inner * before + i) * inner + line % inner]);
      const Exprs outputs = applyMatrix(matrix, inputs);
      for (int64_t i = 0; i < after; ++i)
        results[(line / inner * after + i) * inner + line % inner] = outputs[i];
    }
    extents[axis] = after;
    elements = std::move(results);
  }
};

class TileProgram {
 public:
  TileProgram(const TileTransform& transform, LoopBuilder& code, Expr item)
      : transform_(transform), code_(code), item_(item) {}

  void runAlone(const Ints& points) {
    const Values values = loadAndTransform(points, -1, 0);
    for (int64_t i = 0; i < std::ssize(values.elements); ++i) {
      transform_.store(code_, item_, unflatten(i, toShape(values.extents)), values.elements[i], exists());
    }
  }

  void runSliced(const Ints& points, int64_t axis, Expr slice, Expr lane) {
    const Values values = loadAndTransform(points, axis, slice);
    const int64_t slices = points[axis], columns = std::ssize(values.elements);
    const Shape cells = {slices, columns, kWarpSize};
    const Buffer exchange = code_.allocate("exchange", DType::F32, Scope::Shared, product(cells));
    for (int64_t i = 0; i < columns; ++i)
      code_.store(exchange, flatten({slice, i, lane}, cells), values.elements[i]);
    code_.barrier();
    code_.comment("Transform across the slices.");
    for (int64_t first = 0; first < columns; first += slices) {
      const Expr column = min(first + slice, columns - 1), mask = exists() && first + slice < columns;
      Exprs line;
      for (int64_t i = 0; i < slices; ++i)
        line.push_back(code_.load(exchange, flatten({i, column, lane}, cells)));
      line = applyMatrix(transform_.matrices[axis], line);
      Exprs position = unflatten(column, toShape(values.extents));
      for (int64_t i = 0; i < std::ssize(line); ++i) {
        position[axis] = i;
        transform_.store(code_, item_, position, line[i], mask);
      }
    }
  }

 private:
  Expr exists() const { return item_ < transform_.items; }

  Values loadAndTransform(Ints extents, int64_t sliced, Expr slice) {
    if (sliced >= 0) extents[sliced] = 1;
    Values values{extents};
    for (int64_t i = 0; i < elementCount(extents); ++i) {
      Exprs position = unflatten(i, toShape(extents));
      if (sliced >= 0) position[sliced] = slice;
      values.elements.push_back(transform_.load(code_, item_, position, exists()));
    }
    for (int64_t axis = std::ssize(extents); axis-- > 0;) values.transform(axis, transform_.matrices[axis]);
    return values;
  }

  const TileTransform& transform_;
  LoopBuilder& code_;
  Expr item_;
};

Ints pointsOf(const TileTransform& transform) {
  Ints points;
  for (const Matrix& matrix : transform.matrices) points.push_back(std::ssize(matrix[0]));
  return points;
}

}  // namespace

void transformInRegisters(LoopBuilder& code, const TileTransform& transform, Expr item) {
  TileProgram(transform, code, item).runAlone(pointsOf(transform));
}

bool canTransformTiles(const Ints& points, const GpuSpec& gpu) {
  const int64_t axis = slicedAxis(points), count = elementCount(points);
  return axis < 0 || (count / points[axis] <= kMostValuesInRegisters &&
                      count * kWarpSize * int64_t{sizeof(float)} <= gpu.sharedBytes);
}

LaunchCost costOfTileTransform(const Ints& points, int64_t items, double loadInstructions) {
  constexpr int64_t kOtherRegisters = 28;
  constexpr double kExchangeInstructions = 4;
  const int64_t axis = slicedAxis(points), slices = axis < 0 ? 1 : points[axis];
  const int64_t itemsPerBlock = axis < 0 ? kThreadsUnsliced : kWarpSize,
                values = itemsPerBlock * elementCount(points);
  const auto bytes = static_cast<double>(values * sizeof(float));
  const double each = kTransformInstructions + loadInstructions + (axis < 0 ? 0 : kExchangeInstructions);
  return {
      divideUp(items, itemsPerBlock),
      {itemsPerBlock * slices, elementCount(points) / slices + kOtherRegisters, axis < 0 ? 0 : values * 4},
      {.instructions = static_cast<double>(values) / kWarpSize * each,
       .sharedBytes = (axis < 0 ? 2 : 4) * bytes,
       .cacheBytes = 1.4 * bytes,  // The tensor's side of a tile is smaller, or shared with its neighbours.
       .waits = 2}};
}

void scheduleTileTransform(Kernel& kernel, const std::string& stage, const TileTransform& transform) {
  const Ints points = pointsOf(transform);
  const int64_t axis = slicedAxis(points);
  const int itemsPerBlock = axis < 0 ? kThreadsUnsliced : kWarpSize;
  const int threads = axis < 0 ? kThreadsUnsliced : static_cast<int>(points[axis]) * kWarpSize;
  const Expr blocks = ceilDiv(transform.items, itemsPerBlock);
  kernel.stage(stage, blocks, threads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Expr item = code.let("item", block * itemsPerBlock + thread % itemsPerBlock);
    TileProgram program(transform, code, item);
    axis < 0 ? program.runAlone(points)
             : program.runSliced(points, axis, thread / kWarpSize, thread % kWarpSize);
    if (transform.finish) transform.finish(code, item, thread, threads / itemsPerBlock, itemsPerBlock);
  });
}

}  // namespace kiln::gpu
