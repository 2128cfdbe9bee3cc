#include "backends/gpu/schedules/gemm.h"

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/multiplier.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/stager.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"

namespace kiln::gpu {
namespace {

struct TilePlace {
  Expr batch, split, m, n;
};

/// The work of one block.
class TileProgram {
 public:
  TileProgram(const Gemm& gemm, const GemmTiling& tiling, const Target& target, LoopBuilder& code,
              Expr thread, TilePlace place)
      : tiling_(tiling),
        code_(code),
        steps_(ceilDiv(ceilDiv(gemm.k, tiling.tileK), tiling.splitK)),
        firstStep_(place.split * steps_),
        a_(code, thread, tiling, target, {"a", gemm.a, place.batch, place.m, gemm.m, gemm.k, true}),
        b_(code, thread, tiling, target, {"b", gemm.b, place.batch, place.n, gemm.n, gemm.k, false}),
        multiplier_(makeMultiplier(code, thread, tiling)) {}

  void accumulate() {
    const int64_t ahead = tiling_.stages - 1;
    code_.comment("Fill the pipeline.");
    for (int64_t step = 0; step < ahead; ++step) {
      fetch(step);
      land();
    }
    code_.loop("step", steps_, [&](Expr step) {
      if (isAsync()) awaitCopies(code_, ahead - 1);
      code_.barrier();
      code_.comment("Fetch a later slice into the slot that the last step has just left.");
      fetch(step + ahead);
      code_.comment("Multiply.");
      multiplier_->multiply(a_.slice(step), b_.slice(step));
      land();
    });
    if (isAsync()) awaitCopies(code_, 0);
  }

  const Multiplier& results() const { return *multiplier_; }

 private:
  bool isAsync() const { return a_.isAsync() || b_.isAsync(); }

  void fetch(Expr step) {
    for (Stager* stager : {&a_, &b_}) stager->fetch(step, (firstStep_ + step) * tiling_.tileK, step < steps_);
    if (isAsync()) commitCopies(code_);
  }
  void land() {
    for (Stager* stager : {&a_, &b_}) stager->land();
  }

  const GemmTiling& tiling_;
  LoopBuilder& code_;
  Expr steps_, firstStep_;
  Stager a_, b_;
  std::unique_ptr<Multiplier> multiplier_;
};

void mergeParts(Kernel& kernel, const Gemm& gemm, const Buffer& parts, const Shape& extents) {
  const auto addParts = [&](LoopBuilder& code, const Exprs& at, Expr) {
    const Register sum = code.declare("sum", constant(parts->dtype, 0), at[2]->lanes);
    const auto add = [&](Expr part) {
      const Expr value = code.load(parts, flatten({part, at[0], at[1], at[2]}, extents));
      code.assign(sum, code.read(sum) + value);
    };
    code.loop("part", extents[0], add, 4);
    gemm.store(code, at[0], at[1], at[2], code.read(sum), true);
  };
  mapOver(kernel, "merge", {.shape = {gemm.batch, gemm.m, gemm.n}}, gemm.n != 1, addParts);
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
      arithmetic(arithmetic) {}

int GemmTiling::threads() const {
  return static_cast<int>(tileM / partM * (tileN / partN) * (arithmetic.usesTensorCores() ? kWarpSize : 1));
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
  const Shape partExtents = {tiling.splitK, gemm.batch, gemm.m, gemm.n};
  const Buffer parts =
      tiling.splitK > 1 ? kernel.workspace("parts", arithmetic.sum(), product(partExtents)) : nullptr;
  // Blocks that run together share their rows of A, which then come from the L2 cache.
  const Shape grid = {gemm.batch, tiling.splitK, ceilDiv(gemm.m, tiling.tileM),
                      ceilDiv(gemm.n, tiling.tileN)};
  kernel.stage("gemm", product(grid), tiling.threads(), [&](LoopBuilder& code, Expr block, Expr thread) {
    const Exprs at = splitCounter(code, block, grid, {"batch", "split", "tile_m", "tile_n"});
    const TilePlace place{at[0], at[1], at[2] * tiling.tileM, at[3] * tiling.tileN};
    TileProgram program(gemm, tiling, kernel.target, code, thread, place);
    program.accumulate();
    code.comment("Store the tile.");
    program.results().forEachResult([&](Expr row, Expr column, Expr value) {
      const Expr m = place.m + row, n = place.n + column;
      const Expr mask = m < gemm.m && n < gemm.n;
      if (parts == nullptr) return gemm.store(code, place.batch, m, n, value, mask);
      code.store(parts, flatten({place.split, place.batch, m, n}, partExtents), value, mask);
    });
  });
  if (parts != nullptr) mergeParts(kernel, gemm, parts, partExtents);
}

}  // namespace kiln::gpu
