// Attention that never stores the score matrix.
//
// A block takes a tile of queries through all keys, a tile at a time. It keeps each query's largest score so
// far, and scales the sums that it has made whenever that grows (online softmax). Both products use the
// GEMM's parts, cut so that a thread has the same rows in each.
#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/matrix_operand.h"
#include "backends/gpu/schedules/multiplier.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kThreads = 128, kLanes = 4, kLargestHead = 128;

struct AttentionTiling {
  int64_t across;  ///< The threads that share a query.
  GemmTiling scores, output;

  AttentionTiling(const Node& node, const Config& config)
      : across(config.at("keys") / kLanes),
        scores(tiling(config, config.at("keys"), padded(node.inputs[0], 16))),
        output(tiling(config, padded(node.inputs[2], config.at("keys")), config.at("keys"))) {}

  int64_t sharedBytes() const {
    return scores.sharedBytes() + output.sharedBytes() + scores.tileM * across * int64_t{sizeof(float)};
  }

 private:
  static int64_t padded(const Value* matrix, int64_t least) {
    return std::max(static_cast<int64_t>(std::bit_ceil<uint64_t>(matrix->shape().back().value())), least);
  }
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
  QueryTile(Kernel& kernel, const AttentionTiling& tiling, LoopBuilder& code, Expr thread, Exprs batch,
            Expr firstQuery)
      : kernel_(kernel),
        tiling_(tiling),
        code_(code),
        thread_(thread),
        batch_(std::move(batch)),
        firstQuery_(firstQuery),
        sums_(code, thread, tiling.output),
        weights_{
            code.allocate("weights", DType::F32, Scope::Shared, tiling.output.tileM * tiling.output.pitchA()),
            0, tiling.output.pitchA()},
        partials_(code.allocate("partials", DType::F32, Scope::Shared, tiling.scores.tileM * tiling.across)) {
    for (size_t i = 0; i < sums_.rows().size(); ++i) {
      largest_.push_back(code.declare("largest", constant(DType::F32, -INFINITY)));
      total_.push_back(code.declare("total", constant(DType::F32, 0)));
    }
  }

  void run() {
    const Slice queries = stage("queries", 0, tiling_.scores, firstQuery_, 0);
    code_.loop("key_tile", ceilDiv(keyCount(), tiling_.scores.tileN), [&](Expr tile) {
      const Expr firstKey = tile * tiling_.scores.tileN;
      code_.barrier();
      const Slice keys = stage("keys", 1, tiling_.scores, firstKey, 0),
                  values = stage("values", 2, tiling_.output, 0, firstKey);
      awaitStaged();
      code_.barrier();
      weigh(score(queries, keys, firstKey));
      code_.barrier();
      sums_.multiply(weights_, values);
    });
    awaitStaged();  // The queries, if there are no keys.
    store();
  }

 private:
  Expr extent(int input, int fromEnd) const { return kernel_.node.inputs[input]->shape().end()[-fromEnd]; }
  Expr keyCount() const { return extent(1, 1); }

  Slice stage(const std::string& name, int input, const GemmTiling& tiling, Expr firstOuter, Expr firstK) {
    const bool isLeft = input == 0;
    const GemmOperand operand = matrixOperand(
        kernel_, input, isLeft ? Side::Left : Side::Right,
        [&](Expr, Expr outer, Expr k) { return joined(batch_, isLeft ? Exprs{outer, k} : Exprs{k, outer}); });
    Stager stager(
        code_, thread_, tiling, kernel_.target,
        {name, operand, 0, firstOuter, extent(input, isLeft ? 2 : 1), extent(input, isLeft ? 1 : 2), isLeft});
    stager.fetch(0, firstK, true);
    stager.land();
    return stager.slice(0);
  }

  void awaitStaged() {
    if (!kernel_.target.gpu.hasAsyncCopies()) return;
    commitCopies(code_);
    awaitCopies(code_, 0);
  }

  /// Four scores for each of the thread's queries; minus infinity past the last key.
  Exprs score(const Slice& queries, const Slice& keys, Expr firstKey) {
    FmaMultiplier products(code_, thread_, tiling_.scores);
    products.multiply(queries, keys);
    Exprs scores;
    products.forEachResult([&](Expr row, Expr column, Expr product) {
      const Expr query = firstQuery_ + row, key = firstKey + column;
      Expr value = product * kernel_.node.get<double>("scale");
      if (kernel_.node.inputs.size() > 3) {
        const Exprs index = broadcastIndex(joined(batch_, {query, key}), kernel_.node.inputs[3]->shape());
        value = value + kernel_.ports.load(code_, 3, index, query < extent(0, 2) && key < keyCount());
      }
      scores.push_back(code_.let("score", select(key < keyCount(), value, -INFINITY)));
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
    for (Expr& total : totals) total = select(keyCount() > 0, 1 / total, 0);
    sums_.scaleRows(totals);
    sums_.forEachResult([&](Expr row, Expr column, Expr value) {
      const Expr query = firstQuery_ + row;
      kernel_.ports.store(code_, joined(batch_, {query, column}), value,
                          query < extent(0, 2) && column < extent(2, 1));
    });
  }

  Kernel& kernel_;
  const AttentionTiling& tiling_;
  LoopBuilder& code_;
  Expr thread_;
  Exprs batch_;
  Expr firstQuery_;
  FmaMultiplier sums_;
  Slice weights_;
  Buffer partials_;
  std::vector<Register> largest_, total_;  ///< By query. A total covers only this thread's keys.
};

Shape gridOf(const Node& node, const Config& config) {
  const Shape& output = node.output()->shape();
  return {product(leadingDims(output, 2)), ceilDiv(output.end()[-2], config.at("queries"))};
}

class FusedAttention : public Implementation {
 public:
  explicit FusedAttention(std::string name) : Implementation(std::move(name), "attention") {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (target.device == Device::Cuda && Arithmetic::refusal(Engine::TensorCores, node, target).empty()) {
      return "separate products can use tensor cores";
    }
    for (const int input : {0, 2}) {
      const int64_t head = node.inputs[input]->shape().back().asInt().value_or(0);
      if (head < 1 || head > kLargestHead)
        return fmt::format("the head size must be fixed, and at most {}", kLargestHead);
    }
    return configs(node, target).empty() ? "its tiles do not fit in shared memory"
                                         : Arithmetic::refusal(Engine::Fma, node, target);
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
    const int64_t blocks = typicalValue(product(gridOf(node, config))),
                  keys = typicalValue(node.inputs[1]->shape().back());
    // Over all its key tiles, each product is as much work as a GEMM of that depth.
    const auto along = [&](const GemmTiling& t, int64_t depth) {
      return tileSeconds({blocks, t.tileM, t.tileN, depth, t.arithmetic, 0, kLanes, kLanes}, t, target);
    };
    return along(tiling.scores, ceilDiv(keys, config.at("keys")).value() * tiling.scores.tileK) +
           along(tiling.output, keys);
  }

  // Heads side by side, as the projection that follows wants them.
  Layout outputLayout(const Node& node) const override {
    return node.output()->rank() == 4 ? Layout::ordered({0, 2, 1, 3}) : Layout{};
  }

  void schedule(Kernel& kernel) const override {
    const AttentionTiling tiling(kernel.node, kernel.node.choice.config);
    const Shape grid = gridOf(kernel.node, kernel.node.choice.config);
    kernel.stage("attention", product(grid), kThreads, [&](LoopBuilder& code, Expr block, Expr thread) {
      const Exprs at = splitCounter(code, block, grid, {"head", "query_tile"});
      const Exprs batch = unflatten(at[0], leadingDims(kernel.node.output()->shape(), 2));
      QueryTile(kernel, tiling, code, thread, batch, at[1] * tiling.scores.tileM).run();
    });
  }
};

}  // namespace

std::unique_ptr<Implementation> fusedAttention(std::string name) {
  return std::make_unique<FusedAttention>(std::move(name));
}

}  // namespace kiln::gpu
