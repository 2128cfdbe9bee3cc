// Attention on tensor cores, whose scores never leave the registers.
//
// A warp takes 16 queries through all keys, a tile at a time, while the next tile is on its way. It keeps
// each query's largest score so far, and scales the sums that it has made whenever that grows (online
// softmax). Two neighbouring fragments of scores, rounded to halves, lie just as the left operand of the next
// product must.
#include <cmath>

#include "backends/gpu/schedules/attention.h"
#include "backends/gpu/schedules/fragments.h"
#include "backends/gpu/schedules/team.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kDepth = 16;  // Of one instruction.

struct WarpTiling {
  Arithmetic arithmetic;
  int64_t queries, keys, queryHead, valueHead;

  WarpTiling(const Node& node, const Config& config, const Target& target)
      : arithmetic(Arithmetic::of(Engine::TensorCores, node, target)),
        queries(config.at("queries")),
        keys(config.at("keys")),
        queryHead(paddedHead(node.inputs[0], kDepth)),
        valueHead(columnsOfBlock(node, kDepth)) {}

  GemmTiling scores() const { return tiling(queries, keys, queryHead, kFragmentRows, keys, 1); }
  /// The same product transposed, which has the keys as rows, as they lie in memory.
  GemmTiling transposedScores() const { return tiling(keys, queries, queryHead, keys, kFragmentRows, 2); }
  GemmTiling output() const { return tiling(queries, valueHead, keys, kFragmentRows, valueHead, 2); }

  int64_t sharedBytes() const {
    return ((queries + 2 * keys) * scores().pitchA() + 2 * keys * output().pitchB()) *
           bytesOf(arithmetic.staged);
  }

 private:
  GemmTiling tiling(int64_t m, int64_t n, int64_t k, int64_t partM, int64_t partN, int64_t stages) const {
    GemmTiling result{{{"tile_m", m},
                       {"tile_n", n},
                       {"tile_k", k},
                       {"part_m", partM},
                       {"part_n", partN},
                       {"stages", stages},
                       {"split_k", 1}},
                      arithmetic};
    result.chunksOfWarp = k;
    return result;
  }
};

/// A thread has two queries: `half` 0 in the first two sums of each fragment, and `half` 1 in the others.
class WarpOfQueries {
 public:
  WarpOfQueries(const QueryBlock& block, const WarpTiling& tiling)
      : block_(block),
        tiling_(tiling),
        code_(block.code),
        lane_(block.thread),
        firstRow_(block.thread / kWarpSize * kFragmentRows),
        sums_(declareFragments(tiling.valueHead)) {
    for (const int half : {0, 1}) {
      largest_[half] = code_.declare("largest", constant(DType::F32, -INFINITY));
      total_[half] = code_.declare("total", constant(DType::F32, 0));
    }
  }

  void run() {
    const std::array operands = {block_.operand(0), block_.operand(1), block_.operand(2)};
    const std::array tilings = {tiling_.scores(), tiling_.transposedScores(), tiling_.output()};
    const auto stagerOf = [&](int input, const char* name, Expr firstOuter, Expr outerExtent, Expr depth) {
      return Stager(code_, block_.thread, tilings[input], block_.kernel.target,
                    {name, operands[input], 0, firstOuter, outerExtent, depth, input < 2});
    };
    Stager queries = stagerOf(0, "queries", block_.firstQuery, block_.queryCount(), block_.extent(0, 1));
    Stager keys = stagerOf(1, "keys", 0, block_.keyCount(), block_.extent(0, 1));
    Stager values = stagerOf(2, "values", block_.firstColumn, block_.extent(2, 1), block_.keyCount());
    const Expr tiles = block_.visibleKeyTiles();
    const auto fetch = [&](Expr tile) {
      keys.fetch(tile, 0, tile < tiles, tile * tiling_.keys);
      keys.storeFetched();
      values.fetch(tile, tile * tiling_.keys, tile < tiles);
      values.storeFetched();
      commitCopies(code_);
    };
    queries.fetch(0, 0, true);
    queries.storeFetched();
    fetch(0);
    code_.loop("key_tile", tiles, [&](Expr tile) {
      awaitCopies(code_, 0);
      code_.barrier();
      fetch(tile + 1);
      addValues(weigh(score(queries.slice(0), keys.slice(tile), tile * tiling_.keys)), values.slice(tile));
    });
    awaitCopies(code_, 0);
    store();
  }

 private:
  /// For each half, a pair of values for each fragment.
  using Pairs = std::array<Exprs, 2>;

  std::vector<Register> declareFragments(int64_t columns) {
    std::vector<Register> fragments;
    for (int64_t column = 0; column < columns; column += kFragmentColumns)
      fragments.push_back(code_.declare("sum", constant(DType::F32, 0), kFragmentSums));
    return fragments;
  }
  Expr rowOf(int half) const { return firstRow_ + lane_.row(half); }
  Expr columnsOf(size_t fragment) const { return fragment * kFragmentColumns + lane_.columns(); }
  Expr pairIn(Register fragment, int half) { return pairOf(code_.read(fragment), 2 * half, 2 * half + 1); }

  /// Over the four threads that share a query.
  Expr combineAcross(Reducer reducer, Expr own) {
    return Team{block_.thread, tiling_.scores().threads(), FragmentLane::kPlaces}.combineAll(
        code_, block_.kernel.target, reducer, own);
  }

  Pairs score(const Slice& queries, const Slice& keys, Expr firstKey) {
    const std::vector<Register> products = declareFragments(tiling_.keys);
    for (int64_t k = 0; k < tiling_.queryHead; k += kDepth) {
      const Expr left = loadMatrices(code_, lane_.square(queries, firstRow_, k), false);
      for (size_t j = 0; j < products.size(); j += 2) {
        const Expr two = loadMatrices(code_, lane_.square(keys, j * kFragmentColumns, k), false);
        for (const int i : {0, 1})
          multiplyFragments(code_, tiling_.arithmetic, left, pairOf(two, i, i + 2), products[j + i]);
      }
    }
    Pairs scores;
    for (const int half : {0, 1}) {
      for (size_t j = 0; j < products.size(); ++j)
        scores[half].push_back(block_.score(rowOf(half), firstKey + columnsOf(j), pairIn(products[j], half)));
    }
    return scores;
  }

  /// Each pair's weights, as a word. A NaN that the maximum overlooks still reaches the total through its
  /// weight.
  Pairs weigh(const Pairs& scores) {
    Pairs words;
    Exprs corrections;
    for (const int half : {0, 1}) {
      const Expr before = code_.read(largest_[half]);
      Expr own = before;
      for (const Expr pair : scores[half]) own = max(max(extract(pair, 0), extract(pair, 1)), own);
      const Expr now = combineAcross(Reducer::Max, own);
      const Expr shift =
          code_.let("shift", select(eq(now, -INFINITY), 0, now));  // All keys so far may be masked.
      corrections.push_back(code_.let("correction", apply(Op::Exp, {before - shift})));
      Expr total = code_.read(total_[half]) * corrections[half];
      for (const Expr pair : scores[half]) {
        const Expr weights = code_.let("weights", apply(Op::Exp, {pair - shift}));
        const Expr rounded = cast(tiling_.arithmetic.staged, weights);
        words[half].push_back(packWord({extract(rounded, 0), extract(rounded, 1)}));
        total = total + (extract(weights, 0) + extract(weights, 1));
      }
      code_.assign(total_[half], total);
      code_.assign(largest_[half], now);
    }
    for (const Register sum : sums_)
      code_.assign(sum,
                   code_.read(sum) * pack({corrections[0], corrections[0], corrections[1], corrections[1]}));
    return words;
  }

  void addValues(const Pairs& weights, const Slice& values) {
    for (size_t i = 0; i < weights[0].size(); i += 2) {
      const Expr left = pack({weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]});
      for (size_t j = 0; j < sums_.size(); j += 2) {
        const Expr two =
            loadMatrices(code_, lane_.square(values, i * kFragmentColumns, j * kFragmentColumns), true);
        for (const int k : {0, 1})
          multiplyFragments(code_, tiling_.arithmetic, left, pairOf(two, 2 * k, 2 * k + 1), sums_[j + k]);
      }
    }
  }

  void store() {
    for (const int half : {0, 1}) {
      const Expr total = combineAcross(Reducer::Sum, code_.read(total_[half]));
      const Expr scale = code_.let("scale", select(block_.keyCount() > 0, 1 / total, 0));
      for (size_t j = 0; j < sums_.size(); ++j)
        block_.store(rowOf(half), columnsOf(j), pairIn(sums_[j], half) * scale);
    }
  }

  const QueryBlock& block_;
  const WarpTiling& tiling_;
  LoopBuilder& code_;
  FragmentLane lane_;
  Expr firstRow_;
  std::vector<Register> sums_;
  std::array<Register, 2> largest_, total_;  ///< A total covers only this thread's keys.
};

class TensorCoreAttention : public AttentionImplementation {
 public:
  using AttentionImplementation::AttentionImplementation;

  bool roundsOperands(const Node& node) const override {
    return gpu::roundsOperands(Engine::TensorCores, node);
  }

  std::string refusal(const Node& node, const Target& target) const override {
    if (std::string reason = Arithmetic::refusal(Engine::TensorCores, node, target); !reason.empty())
      return reason;
    if (!isNarrowFloat(Arithmetic::of(Engine::TensorCores, node, target).staged)) return "it takes no tf32";
    return AttentionImplementation::refusal(node, target);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    // Of keys or of values, which may pass through a thread's registers. Large heads leave room for few
    // threads.
    const bool isLarge =
        std::max(paddedHead(node.inputs[0], kDepth), paddedHead(node.inputs[2], kDepth)) > 128;
    const int64_t mostStaged = isLarge ? 128 : 64;
    std::vector<Config> all;
    for (const int64_t queries : {16, 32, 64, 128}) {
      for (const int64_t keys : isLarge ? Ints{32, 16} : Ints{64, 32}) {
        const Config config = {{"queries", queries}, {"keys", keys}};
        const WarpTiling tiling(node, config, target);
        const int64_t staged =
            keys * std::max(tiling.queryHead, tiling.valueHead) / tiling.scores().threads();
        if (tiling.sharedBytes() <= target.gpu.sharedBytes && staged <= mostStaged) all.push_back(config);
      }
    }
    return all;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WarpTiling tiling(node, config, target);
    return productSeconds(node, config, tiling.scores(), tiling.output(), target);
  }

  void schedule(Kernel& kernel) const override {
    const WarpTiling tiling(kernel.node, kernel.node.choice.config, kernel.target);
    forEachBlock(kernel, tiling.scores().threads(),
                 [&](const QueryBlock& block) { WarpOfQueries(block, tiling).run(); });
  }
};

}  // namespace

std::unique_ptr<Implementation> tensorCoreAttention(std::string name) {
  return std::make_unique<TensorCoreAttention>(std::move(name));
}

}  // namespace kiln::gpu
