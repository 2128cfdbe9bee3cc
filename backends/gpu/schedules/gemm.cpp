#include "backends/gpu/schedules/gemm.h"

#include <algorithm>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/multiplier.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/stager.h"
#include "lib/graph/integer_ops.h"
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
      sums.multiply(a_.slice(step), b_.slice(step));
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

/// A warp's share of a column is one part of the moments. Eight of its threads hold it, four apart.
void storeAndMeasure(const MomentGatherer& moments, Expr rowsPerSample, const GemmOutput& c,
                     const GemmTiling& tiling, LoopBuilder& code, Expr thread, const TilePlace& place,
                     const Multiplier& sums) {
  std::vector<std::pair<Expr, std::vector<Stored>>> columns;
  sums.forEachResult([&](Expr row, Expr column, Expr value) {
    const Expr m = place.m + row, n = place.n + column;
    auto known = std::ranges::find(columns, n, [](const auto& each) { return each.first; });
    if (known == columns.end()) known = columns.insert(known, {n, {}});
    known->second.push_back(c.store(code, place.batch, m, n, value, m < c.m && n < c.n));
  });
  code.comment("Gather the moments.");
  const Expr firstRow = place.m + thread / kWarpSize / (tiling.tileN / tiling.partN) * tiling.partM;
  for (const auto& [n, values] : columns) {
    moments.add(code, {thread, tiling.threads(), 8, 4}, values, firstRow / rowsPerSample,
                firstRow % rowsPerSample / tiling.partM, place.batch * c.n + n, firstRow < c.m && n < c.n);
  }
}

}  // namespace

Arithmetic Arithmetic::of(Engine engine, DType dtype, const Target& target) {
  if (engine == Engine::Fma || dtype != DType::F32)
    return {engine, engine == Engine::Fma ? DType::F32 : dtype};
  return {engine, target.precision == Precision::Fp16   ? DType::F16
                  : target.precision == Precision::Bf16 ? DType::BF16
                                                        : DType::F32};
}

Arithmetic Arithmetic::of(Engine engine, const Node& product, const Target& target) {
  if (isIntegerProduct(product)) return {engine, DType::U32, product.inputs[0]->dtype()};
  return of(engine, product.output()->dtype(), target);
}

std::string Arithmetic::refusal(Engine engine, const Node& product, const Target& target) {
  if (isIntegerProduct(product)) return "";
  const DType dtype = product.output()->dtype();
  if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16)
    return "it takes only f32, f16 and bf16";
  if (engine == Engine::Fma) return "";
  if (dtype == DType::F32 && target.precision == Precision::Fp32)
    return "tensor cores need --precision tf32, fp16 or bf16";
  const bool isHalf = of(engine, dtype, target).staged == DType::F16;
  return isHalf || target.gpu.architectures.front() >= 80
             ? ""
             : "tf32 and bf16 tensor cores need --arch sm_80 or later";
}

double Arithmetic::unitRoundoff() const {
  return !usesTensorCores() ? 0x1p-24 : staged == DType::BF16 ? 0x1p-8 : 0x1p-11;
}

Val Arithmetic::narrow(Val operand) const {
  return isNarrowFloat(staged) ? ops::cast(operand, staged) : operand;
}

GemmTiling::GemmTiling(const Config& config, Arithmetic arithmetic)
    : tileM(config.at("tile_m")),
      tileN(config.at("tile_n")),
      tileK(config.at("tile_k")),
      partM(config.at("part_m")),
      partN(config.at("part_n")),
      stages(config.at("stages")),
      splitK(config.at("split_k")),
      arithmetic(arithmetic),
      warpsAlongK(arithmetic.usesTensorCores() ? divideUp(tileK, 8 * arithmetic.chunk()) : 1) {}

int GemmTiling::threads() const {
  return static_cast<int>(tileM / partM * (tileN / partN) *
                          (arithmetic.usesTensorCores() ? warpsAlongK * kWarpSize : 1));
}

GemmOperand panelsOfWeights(Kernel& kernel, Arithmetic arithmetic,
                            std::function<Exprs(Expr, Expr, Expr, Expr)> index) {
  const int64_t panel = kernel.knob("tile_n");
  const auto load = [=, &kernel](LoopBuilder& code, Expr batch, Expr n, Expr k, Expr lane, Expr mask) {
    const Expr column = n % panel * arithmetic.depth() + arithmetic.elementLanes(lane);
    return arithmetic.joined(kernel.ports.load(code, 1, index(batch, n / panel, k, column), mask), lane);
  };
  return {.runsAlongK = false, .run = panel, .load = load, .isPadded = true};
}

void scheduleGemm(Kernel& kernel, const Gemm& gemm, Arithmetic arithmetic) {
  const GemmTiling tiling(kernel.node.choice.config, arithmetic);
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
  const Node* measured = kernel.ports.moments();
  const Expr rowsPerSample = measured != nullptr ? c.m / measured->inputs[0]->shape()[0] : c.m;
  std::optional<MomentGatherer> moments;
  if (measured != nullptr) moments.emplace(kernel, ceilDiv(rowsPerSample, tiling.partM));
  // Blocks that run together share their rows of A, which then come from the L2 cache.
  const Shape grid = {c.batch, tiling.splitK, ceilDiv(c.m, tiling.tileM), ceilDiv(c.n, tiling.tileN)};
  kernel.stage("gemm", product(grid), tiling.threads(), [&](LoopBuilder& code, Expr block, Expr thread) {
    const Exprs at = splitCounter(code, block, grid, {"batch", "split", "tile_m", "tile_n"});
    const TilePlace place{at[0], at[1], at[2] * tiling.tileM, at[3] * tiling.tileN};
    const std::unique_ptr<Multiplier> sums = makeMultiplier(code, thread, tiling);
    accumulate(code, thread, place, *sums);
    code.when(sums->joinWarps(), [&] {
      code.comment("Store the tile.");
      if (moments) return storeAndMeasure(*moments, rowsPerSample, c, tiling, code, thread, place, *sums);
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
  if (parts != nullptr) mergeParts(kernel, c, parts, partExtents);
  if (moments) moments->finish();
}

}  // namespace kiln::gpu
