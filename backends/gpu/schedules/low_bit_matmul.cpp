// A matrix product whose weight stays packed. With many rows it is the GEMM, whose threads unpack the weight
// as they stage it. With a few, as in decoding, a team of threads shares each sum, and uses each weight in
// the register in which it unpacks it. Where the rows vary, the host launches the one that suits them.
//
// Knobs: the GEMM's
#include <bit>

#include "backends/gpu/schedules/gemm_implementation.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/team.h"
#include "lib/graph/low_bit_ops.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

// A quarter of the GEMM's shortest tile. Each of these rows reads the weight again, from the L2 cache.
constexpr int64_t kFewRows = 4;
// A block takes the columns of the narrowest panel, four in each thread: 64 bytes of words side by side.
constexpr int kLanes = 4, kThreadsAcross = 4;

class LowBitSchedule {
 public:
  explicit LowBitSchedule(Kernel& kernel) : kernel_(kernel), weight_(kernel.node) {}

  void emit(Arithmetic arithmetic) {
    const Expr isFew = weight_.rows() <= kFewRows;
    if (isFew != true) multiplyManyRows(arithmetic);
    for (Kernel::Stage& stage : kernel_.stages) stage.blocks = select(isFew, 0, stage.blocks);
    if (isFew != false) multiplyFewRows(select(isFew, weight_.rows(), 0));
  }

 private:
  /// The word that holds step `k` for the columns from `first` on, and its levels. Zeros unless `mask`.
  std::pair<Expr, LowBitWeight::Levels> codesAt(LoopBuilder& code, Expr k, Expr first, Expr lane, Expr mask) {
    const auto load = [&](int input, const Exprs& at) { return kernel_.ports.load(code, input, at, mask); };
    const int64_t width = kernel_.knob("tile_n");
    const Expr word = weight_.wordAt(load, first / width, k, first % width + lane);
    return {word, weight_.levelsAt(load, first / width, k, first % width + lane)};
  }

  void multiplyManyRows(Arithmetic arithmetic) {
    const auto left = [&](LoopBuilder& code, Expr, Expr row, Expr k, Expr lane, Expr mask) {
      return kernel_.ports.load(code, 0, weight_.indexAt(row, k + lane), mask);
    };
    const auto right = [&](LoopBuilder& code, Expr, Expr column, Expr k, Expr lane, Expr mask) {
      const auto [word, levels] = codesAt(code, k, column, lane, mask);
      return weight_.unpack(word, k % weight_.perWord, levels);
    };
    const auto store = [&](LoopBuilder& code, Expr, Expr row, Expr column, Expr value, Expr mask) {
      return Stored{kernel_.ports.store(code, weight_.indexAt(row, column), value, mask), mask};
    };
    const GemmOperand a{.runsAlongK = true, .run = weight_.depth, .load = left};
    const GemmOperand b{.runsAlongK = false, .run = kLanes, .load = right, .isPadded = true};
    scheduleGemm(kernel_, {{1, weight_.rows(), weight_.columns, store}, weight_.depth, a, b}, arithmetic);
  }

  void multiplyFewRows(Expr rows) {
    constexpr int kCudaThreads = 256;
    const int mostThreads = kernel_.target.device == Device::Cuda ? kCudaThreads : kTextureThreads;
    const int64_t words = divideUp(weight_.depth, weight_.perWord);
    const auto members = static_cast<int>(std::bit_floor<uint64_t>(
        std::clamp<int64_t>(words, kWarpSize / kThreadsAcross, mostThreads / kThreadsAcross)));
    const int threads = members * kThreadsAcross;
    const Shape grid = {kernel_.parameter("rows", rows), divideUp(weight_.columns, kLanes * kThreadsAcross)};
    kernel_.stage("few_rows", product(grid), threads, [&](LoopBuilder& code, Expr block, Expr thread) {
      const Team team{thread, threads, members, kThreadsAcross};
      const Exprs at = splitCounter(code, block, grid, {"row", "columns"});
      const Expr first = (at[1] * kThreadsAcross + thread % kThreadsAcross) * kLanes,
                 lane = laneIndex(kLanes);
      const Register sum = code.declare("sum", constant(DType::F32, 0), kLanes);
      code.loop("trip", divideUp(words, members), [&](Expr trip) {
        const Expr k = (trip * members + team.member()) * weight_.perWord;
        const auto [word, levels] = codesAt(code, k, first, lane, k < weight_.depth);
        for (int64_t place = 0; place < weight_.perWord; ++place) {
          const Expr x =
              kernel_.ports.load(code, 0, weight_.indexAt(at[0], k + place), k + place < weight_.depth);
          code.assign(sum, fma(x, weight_.unpack(word, place, levels), code.read(sum)));
        }
      });
      const Expr partial = code.read(sum);
      Exprs totals;
      for (int i = 0; i < kLanes; ++i)
        totals.push_back(team.combineAll(code, kernel_.target, Reducer::Sum, extract(partial, i)));
      kernel_.ports.store(code, weight_.indexAt(at[0], first + lane), pack(totals),
                          eq(team.member(), 0) && first + lane < weight_.columns);
    });
  }

  Kernel& kernel_;
  const LowBitWeight weight_;
};

class LowBitMatmul : public GemmImplementation {
 public:
  using GemmImplementation::GemmImplementation;

  std::string refusal(const Node& node, const Target& target) const override {
    if (engine_ != Engine::Fma && LowBitWeight(node).rows()->range.max <= kFewRows)
      return "it has too few rows for tensor cores";
    return Arithmetic::refusal(engine_, node, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    return ops::withLowBitPanels(node, g.wrap(node.inputs[0]), node.choice.config.at("tile_n"));
  }

  std::optional<Ints> inputOrder(const Node&, int) const override { return Ints{}; }
  void schedule(Kernel& kernel) const override {
    LowBitSchedule(kernel).emit(arithmeticOf(kernel.node, kernel.target));
  }

 private:
  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const LowBitWeight weight(node);
    return {1,
            plannedRows(weight.rows()),
            weight.columns,
            weight.depth,
            arithmeticOf(node, target),
            trafficOf(node, target),
            weight.depth,
            kLanes};
  }
};

}  // namespace

std::unique_ptr<Implementation> lowBitMatmul(std::string name, Engine engine) {
  return std::make_unique<LowBitMatmul>(std::move(name), OpName("low_bit_matmul"), engine);
}

}  // namespace kiln::gpu
