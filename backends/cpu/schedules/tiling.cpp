#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {

Chunks Chunks::evenly(Expr total, int64_t most, int64_t unit) {
  if ((total <= most) == true) return {total, total};
  if (!total.isConst()) return {total, most};
  // An exact divisor makes every length a constant, which is worth a somewhat smaller piece.
  for (int64_t size = most / unit * unit; 3 * size >= 2 * most; size -= unit) {
    if (total.value() % size == 0) return {total, size};
  }
  return {total, roundUp(ceilDiv(total, ceilDiv(total, most)), unit)};
}

void spreadOverThreads(Shares& lead, Shares& other, bool isFree, Expr batches, Expr multiplications,
                       Expr threads) {
  // Below this many multiplications a second thread costs more than it gives.
  constexpr int64_t kLeastWorkPerTask = 1 << 16;
  // Cores vary in speed, so each thread gets several tasks.
  constexpr int64_t kTasksPerThread = 8;
  const auto cutAtLeast = [](Shares& shares, Expr count) {
    shares.count = min(shares.total, max(shares.count, count));
  };
  const Expr mostTasks = multiplications / kLeastWorkPerTask;
  threads = clamp(mostTasks, 1, threads);
  if (isFree) {
    const Expr wanted = select(threads > 1, min(kTasksPerThread * threads, mostTasks), 1);
    cutAtLeast(lead, wanted / max(batches * other.count, 1));
  }
  // Every thread gets equally many tasks, unless they are so many that the odd one out does not matter.
  const Expr tasks = batches * lead.count * other.count;
  const Expr isEven = eq(tasks % threads, 0) || tasks >= 2 * kTasksPerThread * threads;
  lead.count = select(isEven, lead.count, min(lead.total, roundUp(lead.count, threads)));
  cutAtLeast(other, ceilDiv(threads, batches * lead.count));
}

Expr acrossLanes(Expr vector, const std::function<Expr(Expr, Expr)>& combine) {
  for (int half = vector->lanes / 2; half > 0; half /= 2) vector = combine(vector, rotate(vector, half));
  return extract(vector, 0);
}

void vectorLoop(LoopBuilder& code, std::string name, Expr extent, int lanes, const VectorBody& body,
                int unroll) {
  const Expr lane = laneIndex(lanes);
  code.loop(std::move(name), extent / lanes, [&](Expr vector) { body(vector * lanes + lane, true); }, unroll);
  code.when(extent % lanes > 0, [&] { body(extent / lanes * lanes + lane, lane < extent % lanes); });
}

void withStretch(LoopBuilder& code, Expr number, Expr extent, int vectors, int lanes,
                 const std::function<void(const Stretch&)>& body) {
  const int width = vectors * lanes;
  const auto emit = [&](Expr which, Expr length) {
    Stretch stretch;
    for (int v = 0; v < vectors; ++v) {
      const Expr within = v * lanes + laneIndex(lanes);
      if ((within < length) == false) break;
      stretch.indices.push_back(which * width + within);
      stretch.masks.push_back(within < length);
    }
    body(stretch);
  };
  const Expr isWhole = extent % width == 0 ? Expr(true) : number < extent / width;
  code.when(isWhole, [&] { emit(number, width); }, [&] { emit(extent / width, extent % width); });
}

}  // namespace kiln::cpu
