#include "backends/gpu/schedules/gemm.h"

#include <algorithm>

#include "backends/gpu/schedules/fragments.h"
#include "backends/gpu/schedules/gemm_costs.h"
#include "backends/gpu/schedules/multiplier.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/stager.h"
#include "lib/graph/ops.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

/// The work of one block.
class TileProgram {
 public:
  TileProgram(const Gemm& gemm, const GemmTiling& tiling, const Target& target, LoopBuilder& code,
              Expr thread, const TilePlace& place)
      : tiling_(tiling),
        code_(code),
        steps_(ceilDiv(ceilDiv(gemm.k, tiling.tileK), tiling.splitK)),
        firstStep_(place.split * steps_),
        a_(code, thread, tiling, target, {"a", gemm.a, place.batch, place.m, gemm.c.m, gemm.k, true}),
        b_(code, thread, tiling, target, {"b", gemm.b, place.batch, place.n, gemm.c.n, gemm.k, false}) {}

  void accumulate(Multiplier& sums) {
    const int64_t ahead = tiling_.stages - 1;
    code_.comment("Fill the pipeline.");
    for (int64_t step = 0; step < ahead; ++step) {
      fetch(step);
      storeFetched();
    }
    code_.loop("step", steps_, [&](Expr step) {
      if (isAsync()) awaitCopies(code_, ahead - 1);
      code_.barrier();
      code_.comment("Fetch a later slice into the slot that the last step has just left.");
      fetch(step + ahead);
      code_.comment("Multiply.");
      sums.multiply({{a_.slice(step), b_.slice(step)}});
      storeFetched();
    });
    if (isAsync()) awaitCopies(code_, 0);
  }

 private:
  bool isAsync() const { return a_.isAsync() || b_.isAsync(); }

  void fetch(Expr step) {
    for (Stager* stager : {&a_, &b_}) stager->fetch(step, (firstStep_ + step) * tiling_.tileK, step < steps_);
    if (isAsync()) commitCopies(code_);
  }
  void storeFetched() {
    for (Stager* stager : {&a_, &b_}) stager->storeFetched();
  }

  const GemmTiling& tiling_;
  LoopBuilder& code_;
  Expr steps_, firstStep_;
  Stager a_, b_;
};

void mergeParts(Kernel& kernel, const GemmOutput& c, const Buffer& parts, const Shape& extents) {
  const auto addParts = [&](LoopBuilder& code, const Exprs& at, Expr) {
    const Register sum = code.declare("sum", constant(parts->dtype, 0), at[2]->lanes);
    const auto add = [&](Expr part) {
      const Expr value = code.load(parts, flatten({part, at[0], at[1], at[2]}, extents));
      code.assign(sum, code.read(sum) + value);
    };
    code.loop("part", extents[0], add, 4);
    c.store(code, at[0], at[1], at[2], code.read(sum), true);
  };
  mapOver(kernel, "merge", {.shape = {c.batch, c.m, c.n}}, c.n != 1, addParts);
}

/// A part of the moments is a tile's share of a column, if all the block's warps have sums of one sample.
/// Otherwise it is a warp's.
int64_t rowsInPart(const GemmOutput& c, Expr rowsPerSample, const GemmTiling& tiling) {
  const bool isOfOneSample = rowsPerSample == c.m || rowsPerSample % tiling.tileM == 0;
  return isOfOneSample && tiling.warpsAlongK() == 1 ? tiling.tileM : tiling.partM;
}

void storeAndMeasure(const MomentGatherer& moments, const Target& target, Expr rowsPerSample,
                     const GemmOutput& c, const GemmTiling& tiling, LoopBuilder& code, Expr thread,
                     const TilePlace& place, const Multiplier& sums) {
  std::vector<std::pair<Expr, std::vector<Stored>>> columns;
  sums.forEachResult([&](Expr row, Expr column, Expr value) {
    const Expr m = place.m + row, n = place.n + column;
    auto known = std::ranges::find(columns, column, [](const auto& each) { return each.first; });
    if (known == columns.end()) known = columns.insert(known, {column, {}});
    known->second.push_back(c.store(code, place.batch, m, n, value, m < c.m && n < c.n));
  });
  code.comment("Gather the moments.");
  const int64_t rows = rowsInPart(c, rowsPerSample, tiling);
  const Expr warpDown = thread / kWarpSize / (tiling.tileN / tiling.partN);
  const Expr firstRow = rows == tiling.tileM ? place.m : place.m + warpDown * rows;
  const auto keep = [&](Expr column, const Part& part, Expr mask) {
    const Expr n = place.n + column;
    moments.add(code, part, firstRow / rowsPerSample, firstRow % rowsPerSample / rows, place.batch * c.n + n,
                mask && firstRow < c.m && n < c.n);
  };
  std::optional<PartsOfBlock> block;
  if (rows > tiling.partM) block.emplace(code, rows / tiling.partM, tiling.tileN);
  const Team team{thread, tiling.threads(), FragmentLane::kLines, FragmentLane::kPlaces};
  for (const auto& [column, values] : columns) {
    const std::vector<Part> parts = Part::of(code, target, team, values);
    for (int lane = 0; lane < column->lanes; ++lane) {
      const Expr isFirst = eq(team.member(), 0), own = extract(column, lane);
      block ? block->put(warpDown, own, parts[lane], isFirst) : keep(own, parts[lane], isFirst);
    }
  }
  if (block)
    block->join(thread, tiling.threads(), [&](Expr column, const Part& part) { keep(column, part, true); });
}

}  // namespace

GemmTiling::GemmTiling(const Config& config, Arithmetic arithmetic)
    : tileM(config.at("tile_m")),
      tileN(config.at("tile_n")),
      tileK(config.at("tile_k")),
      partM(config.at("part_m")),
      partN(config.at("part_n")),
      stages(config.at("stages")),
      splitK(config.at("split_k")),
      warpsK(config.contains("warps_k") ? config.at("warps_k") : 1),
      arithmetic(arithmetic) {}

int64_t GemmTiling::warpsAlongK() const {
  return arithmetic.usesTensorCores() ? std::max(divideUp(tileK, chunksOfWarp * arithmetic.chunk()), warpsK)
                                      : 1;
}

Config GemmTiling::config() const {
  return {{"tile_m", tileM}, {"tile_n", tileN},  {"tile_k", tileK},  {"part_m", partM},
          {"part_n", partN}, {"stages", stages}, {"split_k", splitK}};
}

// A thread can take words from any columns. `ldmatrix` takes halves as they lie, so those must be prepared.
int64_t GemmTiling::interleavedColumns() const {
  if (!isNarrowFloat(arithmetic.staged)) return 2 * kFragmentColumns;
  return isBPrepared ? std::min(partN, 4 * kFragmentColumns) : kFragmentColumns;
}

Val preparedPanels(Val panels, const Config& config, Arithmetic arithmetic) {
  const Val narrowed = arithmetic.narrow(panels);
  if (!isNarrowFloat(arithmetic.staged)) return narrowed;
  GemmTiling tiling(config, arithmetic);
  tiling.isBPrepared = true;
  const int64_t group = tiling.interleavedColumns();
  const Val groups =
      ops::reshape(narrowed, {panels->type.size() / group, kFragmentColumns, group / kFragmentColumns});
  return ops::copy(ops::reshape(ops::transpose(groups, {0, 2, 1}), panels.shape()));
}

int GemmTiling::threads() const {
  return static_cast<int>(tileM / partM * (tileN / partN) *
                          (arithmetic.usesTensorCores() ? warpsAlongK() * kWarpSize : 1));
}

GemmOperand panelsOfWeights(Kernel& kernel, Arithmetic arithmetic,
                            std::function<Exprs(Expr, Expr, Expr, Expr)> index) {
  const int64_t panel = kernel.knob("tile_n");
  const auto load = [=, &kernel](LoopBuilder& code, Expr batch, Expr n, Expr k, Expr lane, Expr mask) {
    const Expr column = n % panel * arithmetic.depth() + arithmetic.elementLanes(lane);
    return arithmetic.joined(kernel.ports.load(code, 1, index(batch, n / panel, k, column), mask), lane);
  };
  return {.runsAlongK = false, .run = panel, .load = load, .isPadded = true, .isPrepared = true};
}

void scheduleGemm(Kernel& kernel, const Gemm& gemm, Arithmetic arithmetic) {
  GemmTiling tiling(kernel.node.choice.config, arithmetic);
  tiling.isANarrowed = gemm.a.isPrepared;
  tiling.isBPrepared = gemm.b.isPrepared;
  scheduleTiles(kernel, gemm.c, tiling,
                [&](LoopBuilder& code, Expr thread, const TilePlace& place, Multiplier& sums) {
                  TileProgram(gemm, tiling, kernel.target, code, thread, place).accumulate(sums);
                });
}

void scheduleTiles(Kernel& kernel, const GemmOutput& c, const GemmTiling& tiling,
                   const Accumulate& accumulate) {
  const Shape partExtents = {tiling.splitK, c.batch, c.m, c.n};
  const Buffer parts =
      tiling.splitK > 1 ? kernel.workspace("parts", tiling.arithmetic.sum(), product(partExtents)) : nullptr;
  const Node* measured = c.isFinal ? kernel.ports.moments() : nullptr;
  const Expr rowsPerSample = measured != nullptr ? c.m / measured->inputs[0]->shape()[0] : c.m;
  std::optional<MomentGatherer> moments;
  if (measured != nullptr)
    moments.emplace(kernel, ceilDiv(rowsPerSample, rowsInPart(c, rowsPerSample, tiling)));
  // Blocks that run together share their rows of A, which then come from the L2 cache.
  const Shape grid = {c.batch, tiling.splitK, ceilDiv(c.m, tiling.tileM), ceilDiv(c.n, tiling.tileN)};
  kernel.stage("gemm", product(grid), tiling.threads(), [&](LoopBuilder& code, Expr block, Expr thread) {
    const Exprs at = splitCounter(code, block, grid, {"batch", "split", "tile_m", "tile_n"});
    const TilePlace place{at[0], at[1], at[2] * tiling.tileM, at[3] * tiling.tileN};
    const std::unique_ptr<Multiplier> sums = makeMultiplier(code, thread, tiling);
    accumulate(code, thread, place, *sums);
    code.when(sums->joinWarps(), [&] {
      code.comment("Store the tile.");
      if (moments)
        return storeAndMeasure(*moments, kernel.target, rowsPerSample, c, tiling, code, thread, place, *sums);
      sums->forEachResult([&](Expr row, Expr column, Expr value) {
        const Expr m = place.m + row, n = place.n + column, mask = m < c.m && n < c.n;
        if (parts == nullptr) {
          c.store(code, place.batch, m, n, value, mask);
        } else {
          code.store(parts, flatten({place.split, place.batch, m, n}, partExtents), value, mask);
        }
      });
    });
  });
  keepResident(kernel, registersOf(tiling) + kRegistersToStage);
  if (parts != nullptr) mergeParts(kernel, c, parts, partExtents);
  if (moments) moments->finish();
}

}  // namespace kiln::gpu
