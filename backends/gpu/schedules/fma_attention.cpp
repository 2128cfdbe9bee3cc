// Attention on the FMA units that never stores the score matrix.
//
// A block takes a tile of queries through all keys, a tile at a time. It keeps each query's largest score so
// far, and scales the sums that it has made whenever that grows (online softmax). Both products use the
// GEMM's parts, cut so that a thread has the same rows in each.
#include <cmath>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/attention.h"
#include "backends/gpu/schedules/multiplier.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kThreads = 128, kLanes = 4;
/// Of the queries' head. A larger one goes through shared memory in pieces, once for each tile of keys.
constexpr int64_t kMostDepth = 128;

struct AttentionTiling {
  int64_t across;  ///< The threads that share a query.
  GemmTiling scores, output;

  AttentionTiling(const Node& node, const Config& config)
      : across(config.at("keys") / kLanes),
        scores(tiling(config, config.at("keys"), std::min(paddedHead(node.inputs[0], 16), kMostDepth))),
        output(tiling(config, columnsOfBlock(node, config.at("keys")), config.at("keys"))) {}

  int64_t sharedBytes() const {
    return scores.sharedBytes() + output.sharedBytes() + scores.tileM * across * int64_t{sizeof(float)};
  }

 private:
  GemmTiling tiling(const Config& config, int64_t columns, int64_t depth) const {
    const int64_t queries = config.at("queries");
    return {{{"tile_m", queries},
             {"tile_n", columns},
             {"tile_k", depth},
             {"part_m", queries * across / kThreads},
             {"part_n", columns / across},
             {"stages", 1},
             {"split_k", 1}},
            {Engine::Fma}};
  }
};

class QueryTile {
 public:
  QueryTile(const QueryBlock& block, const AttentionTiling& tiling)
      : block_(block),
        tiling_(tiling),
        code_(block.code),
        thread_(block.thread),
        sums_(code_, thread_, tiling.output),
        weights_{code_.allocate("weights", DType::F32, Scope::Shared,
                                tiling.output.tileM * tiling.output.pitchA()),
                 0, tiling.output.pitchA()},
        partials_(
            code_.allocate("partials", DType::F32, Scope::Shared, tiling.scores.tileM * tiling.across)) {
    for (size_t i = 0; i < sums_.rows().size(); ++i) {
      largest_.push_back(code_.declare("largest", constant(DType::F32, -INFINITY)));
      total_.push_back(code_.declare("total", constant(DType::F32, 0)));
    }
  }

  void run() {
    const Expr pieces = ceilDiv(block_.extent(0, 1), tiling_.scores.tileK);
    Slice queries;
    if (pieces == 1) queries = stage("queries", 0, tiling_.scores, block_.firstQuery, 0);
    code_.loop("key_tile", block_.visibleKeyTiles(), [&](Expr tile) {
      const Expr firstKey = tile * tiling_.scores.tileN;
      code_.barrier();
      const Slice values = stage("values", 2, tiling_.output, block_.firstColumn, firstKey);
      FmaMultiplier products(code_, thread_, tiling_.scores);
      code_.loop("piece", pieces, [&](Expr piece) {
        const Expr firstK = piece * tiling_.scores.tileK;
        if (pieces != 1) {
          code_.barrier();
          queries = stage("queries", 0, tiling_.scores, block_.firstQuery, firstK);
        }
        const Slice keys = stage("keys", 1, tiling_.scores, firstKey, firstK);
        awaitStaged();
        code_.barrier();
        products.multiply(queries, keys);
      });
      weigh(score(products, firstKey));
      code_.barrier();
      sums_.multiply(weights_, values);
    });
    awaitStaged();  // The queries, if there are no keys.
    store();
  }

 private:
  Slice stage(const std::string& name, int input, const GemmTiling& tiling, Expr firstOuter, Expr firstK) {
    const bool isLeft = input == 0;
    const GemmOperand operand = block_.operand(input);
    Stager stager(code_, thread_, tiling, block_.kernel.target,
                  {name, operand, 0, firstOuter, block_.extent(input, isLeft ? 2 : 1),
                   block_.extent(input, isLeft ? 1 : 2), isLeft});
    stager.fetch(0, firstK, true);
    stager.storeFetched();
    return stager.slice(0);
  }

  void awaitStaged() {
    if (!block_.kernel.target.gpu.hasAsyncCopies()) return;
    commitCopies(code_);
    awaitCopies(code_, 0);
  }

  /// Four scores for each of the thread's queries.
  Exprs score(const FmaMultiplier& products, Expr firstKey) {
    Exprs scores;
    products.forEachResult([&](Expr row, Expr column, Expr product) {
      scores.push_back(block_.score(row, firstKey + column, product));
    });
    return scores;
  }

  static Expr combineLanes(Op op, Expr x) {
    return apply(op, {apply(op, {extract(x, 0), extract(x, 1)}), apply(op, {extract(x, 2), extract(x, 3)})});
  }

  /// Combines one value for each query over the threads that share it.
  Exprs combineAcross(Op op, const Exprs& own) {
    const Exprs& rows = sums_.rows();
    for (size_t i = 0; i < rows.size(); ++i)
      code_.store(partials_, rows[i] * tiling_.across + thread_ % tiling_.across, own[i]);
    code_.barrier();
    Exprs combined;
    for (const Expr row : rows) {
      Expr lanes;
      for (int64_t first = 0; first < tiling_.across; first += kLanes) {
        const Expr four = code_.load(partials_, row * tiling_.across + first + laneIndex(kLanes));
        lanes = first == 0 ? four : apply(op, {lanes, four});
      }
      combined.push_back(code_.let("combined", combineLanes(op, lanes)));
    }
    return combined;
  }

  // A NaN that the maximum overlooks still reaches the total through its weight.
  void weigh(const Exprs& scores) {
    Exprs own, corrections;
    for (const Expr four : scores) own.push_back(combineLanes(Op::Max, four));
    const Exprs ofTile = combineAcross(Op::Max, own);
    for (size_t i = 0; i < scores.size(); ++i) {
      const Expr before = code_.read(largest_[i]), now = max(before, ofTile[i]);
      // All keys so far may be masked.
      const Expr shift = code_.let("shift", select(eq(now, -INFINITY), 0, now));
      const Expr weights = apply(Op::Exp, {scores[i] - shift});
      corrections.push_back(code_.let("correction", apply(Op::Exp, {before - shift})));
      code_.store(weights_.buffer,
                  weights_.at(sums_.rows()[i], thread_ % tiling_.across * kLanes + laneIndex(kLanes)),
                  weights);
      code_.assign(total_[i], fma(code_.read(total_[i]), corrections[i], combineLanes(Op::Add, weights)));
      code_.assign(largest_[i], now);
    }
    sums_.scaleRows(corrections);
  }

  void store() {
    Exprs totals;
    for (const Register total : total_) totals.push_back(code_.read(total));
    totals = combineAcross(Op::Add, totals);
    for (Expr& total : totals) total = select(block_.keyCount() > 0, 1 / total, 0);
    sums_.scaleRows(totals);
    sums_.forEachResult([&](Expr row, Expr column, Expr value) { block_.store(row, column, value); });
  }

  const QueryBlock& block_;
  const AttentionTiling& tiling_;
  LoopBuilder& code_;
  Expr thread_;
  FmaMultiplier sums_;
  Slice weights_;
  Buffer partials_;
  std::vector<Register> largest_, total_;  ///< By query. A total covers only this thread's keys.
};

class FmaAttention : public AttentionImplementation {
 public:
  using AttentionImplementation::AttentionImplementation;

  std::string refusal(const Node& node, const Target& target) const override {
    if (target.device == Device::Cuda && Arithmetic::refusal(Engine::TensorCores, node, target).empty()) {
      return "its products can use tensor cores";
    }
    if (std::string reason = Arithmetic::refusal(Engine::Fma, node, target); !reason.empty()) return reason;
    return AttentionImplementation::refusal(node, target);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    std::vector<Config> all;
    for (const int64_t queries : {16, 32, 64}) {
      for (const int64_t keys : {64, 32}) {
        const Config config = {{"queries", queries}, {"keys", keys}};
        const AttentionTiling tiling(node, config);
        if (tiling.sharedBytes() <= target.gpu.sharedBytes && tiling.output.partM * tiling.output.partN <= 32)
          all.push_back(config);
      }
    }
    return all;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const AttentionTiling tiling(node, config);
    return productSeconds(node, config, tiling.scores, tiling.output, target);
  }

  void schedule(Kernel& kernel) const override {
    const AttentionTiling tiling(kernel.node, kernel.node.choice.config);
    forEachBlock(kernel, kThreads, [&](const QueryBlock& block) { QueryTile(block, tiling).run(); });
  }
};

}  // namespace

std::unique_ptr<Implementation> fmaAttention(std::string name) {
  return std::make_unique<FmaAttention>(std::move(name));
}

}  // namespace kiln::gpu
