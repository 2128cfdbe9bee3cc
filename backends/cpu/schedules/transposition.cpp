// A copy between two layouts that swap two runs of axes, as channels-first and channels-last do.
//
// Squares are transposed in registers, so both sides move whole vectors. A gather would touch a line for each
// lane, and where a plane's size is a power of two, all those lines fall in one set of each cache.
#include <algorithm>
#include <bit>

#include "backends/cpu/schedules/panel.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

// A task's block is then 64 KB on each side, which stays in L2, and its longer rows are 16 lines.
constexpr int64_t kLongSide = 256, kShortSide = 64;
// With fewer, most of the smallest square is empty, and a gather does as well.
constexpr int64_t kFewestRows = 3;

Ints extendedAxes(const TensorType& type) {
  Ints axes = type.axisOrder();
  std::erase_if(axes, [&](int64_t axis) { return type.shape[axis] == 1; });
  return axes;
}

/// The source lies as [outer, written, read], and the result as [outer, read, written].
struct Swap {
  Shape shape;
  Ints outer, read, written;

  static std::optional<Swap> between(const TensorType& from, const TensorType& to) {
    Ints source = extendedAxes(from);
    const Ints result = extendedAxes(to);
    const auto [first, rest] = std::ranges::mismatch(source, result);
    if (first == source.end()) return std::nullopt;
    const auto cut = std::find(first, source.end(), *rest);
    Swap swap{to.shape, {source.begin(), first}, {cut, source.end()}, {first, cut}};
    std::rotate(first, cut, source.end());
    return source == result ? std::optional(swap) : std::nullopt;
  }

  Expr sizeOf(const Ints& axes) const { return product(permuted(shape, axes)); }

  Exprs indexAt(Expr sample, Expr alongRead, Expr alongWritten) const {
    Exprs index(shape.size(), 0);
    for (const auto& [axes, at] :
         {std::pair(outer, sample), std::pair(read, alongRead), std::pair(written, alongWritten)}) {
      const Exprs places = unflatten(at, permuted(shape, axes));
      for (size_t i = 0; i < axes.size(); ++i) index[axes[i]] = places[i];
    }
    return index;
  }
};

// A prologue, such as a pad, may break a run of axes into pieces.
bool readsVectors(Ports& ports, const Swap& swap, int lanes) {
  const Expr vector = makeCounter("vector", ceilDiv(swap.sizeOf(swap.read), lanes));
  const Exprs index =
      swap.indexAt(makeCounter("sample", swap.sizeOf(swap.outer)), vector * lanes + laneIndex(lanes),
                   makeCounter("row", swap.sizeOf(swap.written)));
  return std::ranges::all_of(ports.loadsBehind(0, index), &Access::isContiguous);
}

void moveSquare(LoopBuilder& code, Ports& ports, const Swap& swap, Expr sample, Expr read, Expr written,
                int lanes) {
  const Expr lane = laneIndex(lanes);
  const auto exists = [&](Expr alongRead, Expr alongWritten) {
    return alongRead < swap.sizeOf(swap.read) && alongWritten < swap.sizeOf(swap.written);
  };
  const auto move = [&](bool isWhole) {
    Exprs rows;
    for (int i = 0; i < lanes; ++i) {
      const Expr mask = isWhole || exists(read + lane, written + i);
      rows.push_back(
          code.let("row", ports.load(code, 0, swap.indexAt(sample, read + lane, written + i), mask)));
    }
    rows = transposed(code, rows);
    for (int i = 0; i < lanes; ++i) {
      const Expr mask = isWhole || exists(read + i, written + lane);
      ports.store(code, swap.indexAt(sample, read + i, written + lane), rows[i], mask);
    }
  };
  const Expr noneIsCut = swap.sizeOf(swap.read) % lanes == 0 && swap.sizeOf(swap.written) % lanes == 0;
  code.when(
      noneIsCut || exists(read + lanes - 1, written + lanes - 1), [&] { move(true); }, [&] { move(false); });
}

}  // namespace

bool tryTransposition(Kernel& kernel) {
  const Node& node = kernel.node;
  if (!node.is("copy") || computeType(node.output()->dtype()) != DType::F32) return false;
  const std::optional<Swap> swap = Swap::between(node.inputs[0]->type, node.output()->type);
  if (!swap) return false;
  const Expr read = swap->sizeOf(swap->read), written = swap->sizeOf(swap->written);
  const int64_t narrowest = typicalValue(min(read, written));
  if (narrowest < kFewestRows) return false;
  const int lanes = std::min<int64_t>(floatLanes(kernel.target), std::bit_ceil<uint64_t>(narrowest));
  if (lanes == 1 || !readsVectors(kernel.ports, *swap, lanes)) return false;

  const bool readIsLong = typicalValue(read) >= typicalValue(written);
  const Chunks longer = Chunks::evenly(readIsLong ? read : written, kLongSide, lanes),
               shorter = Chunks::evenly(readIsLong ? written : read, kShortSide, lanes);
  const Shape tasks = {swap->sizeOf(swap->outer), longer.count(), shorter.count()};
  kernel.stage("transpose", product(tasks), 1, [&](LoopBuilder& code, Expr block, Expr) {
    const Exprs task = unflatten(block, tasks);
    const Shape squares = {ceilDiv(shorter.length(task[2]), lanes), ceilDiv(longer.length(task[1]), lanes)};
    code.loops("square", squares, [&](const Exprs& square) {
      const Expr across = code.let("across", shorter.begin(task[2]) + square[0] * lanes),
                 along = code.let("along", longer.begin(task[1]) + square[1] * lanes);
      moveSquare(code, kernel.ports, *swap, task[0], readIsLong ? along : across, readIsLong ? across : along,
                 lanes);
    });
  });
  return true;
}

}  // namespace kiln::cpu
