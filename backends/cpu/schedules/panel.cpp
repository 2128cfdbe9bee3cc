#include "backends/cpu/schedules/panel.h"

#include <algorithm>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

// A few squares, which take about as long as a line from memory.
constexpr int kColumnsAhead = 64;

}  // namespace

// Swaps the blocks on either side of the diagonal, from the smallest to the largest. Each step is one shuffle
// of two registers.
Exprs transposed(LoopBuilder& code, Exprs rows) {
  const int size = static_cast<int>(rows.size());
  for (int block = 1; block < size; block *= 2) {
    for (int row = 0; row < size; ++row) {
      if ((row & block) != 0) continue;
      Exprs upper, lower;
      for (int lane = 0; lane < size; ++lane) {
        const Expr from = rows[row + (lane & block)];
        upper.push_back(extract(from, lane & ~block));
        lower.push_back(extract(from, lane | block));
      }
      rows[row] = code.let("row", pack(upper));
      rows[row + block] = code.let("row", pack(lower));
    }
  }
  return rows;
}

void packPanel(LoopBuilder& code, Ports& ports, const PanelSource& source, const Buffer& to, Expr offset,
               int width, int lanes) {
  const auto gathersAt = [&](Expr k, Expr column) {
    return std::ranges::count_if(ports.loadsBehind(source.input, source.indexAt(k, column)),
                                 [](const Access& access) { return !access.isContiguous(); });
  };
  const Expr lane = laneIndex(lanes);
  const Expr someK = makeCounter("k", source.depth), someColumn = makeCounter("column", source.columns);
  const Expr vectorOfK = makeCounter("k", ceilDiv(source.depth, lanes)) * lanes + lane;
  const Expr vectorOfColumns = makeCounter("column", ceilDiv(source.columns, lanes)) * lanes + lane;
  // A transposition takes as long as gathering a quarter of its lanes.
  if (gathersAt(someK, vectorOfColumns) <= gathersAt(vectorOfK, someColumn) ||
      4 * typicalValue(source.depth) < lanes) {
    return code.loop("k", source.depth, [&](Expr k) {
      vectorLoop(
          code, "column", source.columns, lanes,
          [&](Expr column, Expr mask) {
            code.store(to, offset + k * width + column,
                       ports.load(code, source.input, source.indexAt(k, column), mask));
          },
          width / lanes);
    });
  }
  const Buffer square = code.allocate("square", DType::F32, Scope::Private, lanes * lanes);
  code.loop("columns", ceilDiv(source.columns, lanes), [&](Expr group) {
    vectorLoop(code, "k", source.depth, lanes, [&](Expr k, Expr mask) {
      code.loop("column", min(source.columns - group * lanes, lanes), [&](Expr i) {
        const Exprs ahead = source.indexAt(k - lane, group * lanes + i + kColumnsAhead);
        prefetchMoving(code, ports.loadsBehind(source.input, ahead), i, Cache::L2);
        code.store(square, i * lanes + lane,
                   ports.load(code, source.input, source.indexAt(k, group * lanes + i), mask));
      });
      Exprs rows;
      for (int i = 0; i < lanes; ++i) rows.push_back(code.load(square, i * lanes + lane));
      rows = transposed(code, rows);
      for (int i = 0; i < lanes; ++i)
        code.store(to, offset + (k - lane + i) * width + group * lanes + lane, rows[i]);
    });
  });
}

}  // namespace kiln::cpu
