// Products with a pruned weight. A thread walks the blocks of one panel and sums up to four of its columns,
// for a few rows. Where that leaves too few threads, as at batch 1, a team takes the blocks in turn instead.
//
// Knobs: block (its width); rows (of a thread); team (the threads that share a sum).
#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/team.h"
#include "lib/kernel/conv_shape.h"
#include "lib/kernel/sparse.h"

namespace kiln::gpu {
namespace {

constexpr int kThreads = 64;
constexpr int kBlocksInFlight = 4;

SparseTiling tilingOf(const Config& config) {
  return {config.at("block"), config.at("rows"), config.contains("team") ? config.at("team") : 1};
}

class SparseSchedule {
 public:
  explicit SparseSchedule(Kernel& kernel)
      : kernel_(kernel),
        product_(kernel),
        tiling_(tilingOf(kernel.node.choice.config)),
        teams_{ceilDiv(product_.rows, tiling_.rows), ceilDiv(product_.columns, tiling_.block),
               tiling_.block / tiling_.lanes()} {}

  void emit() {
    const int64_t teamsPerBlock = kThreads / tiling_.team;
    const Expr blocks = ceilDiv(product(teams_), teamsPerBlock);
    kernel_.stage("sparse", blocks, kThreads, [&](LoopBuilder& code, Expr block, Expr thread) {
      const Team team{thread, kThreads, tiling_.team};
      // A spare team repeats the last one's work and stores nothing, since all threads must reach a barrier.
      const Expr number = block * teamsPerBlock + thread / tiling_.team;
      const Exprs at =
          splitCounter(code, min(number, product(teams_) - 1), teams_, {"rows", "panel", "part"});
      const Expr firstRow = at[0] * tiling_.rows;
      const Expr column = at[2] * tiling_.lanes() + laneIndex(tiling_.lanes());
      const std::vector<Register> sums = accumulate(code, team, firstRow, at[1], column);
      const Expr output = at[1] * tiling_.block + column;
      const Expr stores = number < product(teams_) && eq(team.member(), 0) && output < product_.columns;
      for (int64_t r = 0; r < tiling_.rows; ++r) {
        kernel_.ports.store(code, product_.indexAt(firstRow + r, output), totalOf(code, team, sums[r]),
                            stores && firstRow + r < product_.rows);
      }
    });
  }

 private:
  std::vector<Register> accumulate(LoopBuilder& code, const Team& team, Expr firstRow, Expr panel,
                                   Expr column) {
    std::vector<Register> sums;
    for (int64_t r = 0; r < tiling_.rows; ++r)
      sums.push_back(code.declare("sum", constant(DType::F32, 0), tiling_.lanes()));
    // The clamps change no value. They tell the simplifier that these indices fit in 32 bits.
    const auto startOf = [&](Expr which) {
      return code.let("start",
                      clamp(product_.firstBlock(code, which), 0, kernel_.node.inputs[1]->shape()[0]));
    };
    const Expr first = startOf(panel) + team.member();
    const auto addBlock = [&](Expr trip) {
      const Expr block = first + trip * team.size;
      const Expr channel =
          code.let("channel", clamp(product_.channelOf(code, block), 0, product_.channels - 1));
      const Expr weights = product_.weightsOf(code, block, column);
      for (int64_t r = 0; r < tiling_.rows; ++r) {
        const Expr x = kernel_.ports.load(code, 0, product_.indexAt(firstRow + r, channel),
                                          firstRow + r < product_.rows);
        code.assign(sums[r], fma(x, weights, code.read(sums[r])));
      }
    };
    code.loop("trip", ceilDiv(max(startOf(panel + 1) - first, 0), team.size), addBlock, kBlocksInFlight);
    return sums;
  }

  Expr totalOf(LoopBuilder& code, const Team& team, Register sum) const {
    const Expr partial = code.read(sum);
    Exprs totals;
    for (int lane = 0; lane < partial->lanes; ++lane)
      totals.push_back(team.combineAll(code, kernel_.target, Reducer::Sum, extract(partial, lane)));
    return pack(totals);
  }

  Kernel& kernel_;
  const SparseProduct product_;
  const SparseTiling tiling_;
  const Shape teams_;
};

class BlockSparse : public Implementation {
 public:
  BlockSparse(std::string name, OpName op, bool splits)
      : Implementation(std::move(name), op), splits_(splits) {}

  std::string refusal(const Node& node, const Target&) const override { return SparseWeight::refusal(node); }

  Hazard hazard() const override { return Hazard::NonFinite; }

  std::vector<Config> configs(const Node&, const Target&) const override {
    std::vector<Config> all;
    for (const int64_t block : {1, 2, 4, 8, 16, 32}) {
      for (const int64_t rows : splits_ ? Ints{1, 2} : Ints{1, 2, 4, 8}) {
        const Config config = {{"block", block}, {"rows", rows}};
        if (!splits_) all.push_back(config);
        for (int64_t team = 2; splits_ && team <= kThreads; team *= 2)
          all.emplace_back(config)["team"] = team;
      }
    }
    return all;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const SparseWeight weight(node);
    const SparseTiling tiling = tilingOf(config);
    return sparseSeconds({typicalValue(node.output()->type.size() / weight.outputs), weight.inputs,
                          weight.outputs, weight.blockCount(tiling.block)},
                         tiling, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    return SparseWeight(node).pack(g, node.choice.config.at("block"));
  }

  Layout outputLayout(const Node& node) const override {
    return op == "conv" ? channelsLast(node) : Layout{};
  }
  void schedule(Kernel& kernel) const override { SparseSchedule(kernel).emit(); }

 private:
  bool splits_;
};

}  // namespace

std::unique_ptr<Implementation> blockSparse(std::string name, OpName op, bool splits) {
  return std::make_unique<BlockSparse>(std::move(name), op, splits);
}

}  // namespace kiln::gpu
