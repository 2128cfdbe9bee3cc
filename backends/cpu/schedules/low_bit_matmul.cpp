// A matrix product whose weight stays packed. A task takes a block of rows and one panel. A single row, as in
// decoding, unpacks each weight in a register and uses it at once. More rows share the work: a stretch of the
// panel is unpacked into cache, and register tiles run over that.
//
// Knobs: rows, vectors (the register tile)
#include <numeric>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/low_bit_ops.h"
#include "lib/graph/ops.h"

namespace kiln::cpu {
namespace {

// Unpacking a vector takes a shift, a mask, a conversion and an FMA.
constexpr double kUnpackingCycles = 1.5;
// With this many rows, that is a few percent of the work.
constexpr int64_t kBlockRows = 192;
// An unpacked stretch of a panel then stays in L1, or close to it.
constexpr int64_t kStretchFloats = 8192;
// Far enough ahead to hide the latency of memory, across the page boundaries at which hardware stops.
constexpr int64_t kPrefetchBytes = 2048;

class LowBitSchedule {
 public:
  explicit LowBitSchedule(Kernel& kernel)
      : kernel_(kernel),
        weight_(kernel.node),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        rowTiles_(weight_.rows(), tile_.rows),
        group_(std::gcd(weight_.block, 4 * weight_.perWord)),
        stretches_(
            Chunks::evenly(weight_.depth, std::max(kStretchFloats / tile_.columns(), group_), group_)) {}

  void emit() {
    const int64_t blockTiles = kBlockRows / tile_.rows, panels = divideUp(weight_.columns, tile_.columns());
    const Shares blocks{rowTiles_.count(),
                        kernel_.parameter("row_blocks", ceilDiv(rowTiles_.count(), blockTiles))};
    kernel_.stage("multiply", blocks.count * panels, 1, [&](LoopBuilder& code, Expr task, Expr) {
      code_ = &code;
      panel_ = code.let("panel", task % panels);
      code.when(
          eq(weight_.rows(), 1), [&] { multiplyOneRow(); },
          [&] {
            const Expr first = code.let("first_tile", blocks.begin(task / panels));
            multiplyRows(first, code.let("tiles", blocks.end(task / panels) - first), blockTiles);
          });
    });
  }

 private:
  /// Takes the weights of one step of the sum, and that step's place in its word.
  using Step = std::function<void(Expr k, int place, const Exprs& weights)>;

  Exprs inOnlyRow(Expr column) const { return joined(Exprs(weight_.rowAxes.size(), 0), {column}); }
  Expr columnOf(int vector) const { return vector * tile_.lanes + laneIndex(tile_.lanes); }

  void prefetchAhead(int input, Expr row) {
    const auto access = kernel_.ports.locate(input, {panel_, row, 0});
    if (!access) return;
    const int64_t width = bytesOf(access->buffer->dtype);
    for (int64_t at = 0; at < tile_.columns() * width; at += kLineBytes)
      prefetch(*code_, access->buffer, access->offset + (kPrefetchBytes + at) / width, Cache::L1);
  }

  // `count` steps from `first`, which lie within one block.
  void unpackGroup(Expr first, int64_t count, const Step& step) {
    LoopBuilder& code = *code_;
    const auto load = [&](int input, const Exprs& index) { return kernel_.ports.load(code, input, index); };
    prefetchAhead(2, first / weight_.block);
    std::vector<LowBitWeight::Levels> levels;
    for (int v = 0; v < tile_.vectors; ++v) {
      const auto [scale, offset] = weight_.levelsAt(load, panel_, first, columnOf(v));
      levels.push_back({code.let("scale", scale), code.let("offset", offset)});
    }
    const auto unpackWord = [&](Expr k, int64_t places) {
      prefetchAhead(1, k / weight_.perWord);
      Exprs words;
      for (int v = 0; v < tile_.vectors; ++v) words.push_back(weight_.wordAt(load, panel_, k, columnOf(v)));
      for (int place = 0; place < places; ++place) {
        Exprs weights;
        for (int v = 0; v < tile_.vectors; ++v) weights.push_back(weight_.unpack(words[v], place, levels[v]));
        step(k + place, place, weights);
      }
    };
    const int64_t perWord = weight_.perWord;
    code.loop("word", count / perWord, [&](Expr word) { unpackWord(first + word * perWord, perWord); });
    if (count % perWord != 0) unpackWord(first + count / perWord * perWord, count % perWord);
  }

  void multiplyOneRow() {
    LoopBuilder& code = *code_;
    // Even and odd steps have sums of their own, so that an FMA need not wait for the one before.
    std::vector<Register> sums;
    for (int i = 0; i < 2 * tile_.vectors; ++i)
      sums.push_back(code.declare("sum", constant(DType::F32, 0), tile_.lanes));
    const Step add = [&](Expr k, int place, const Exprs& weights) {
      const Expr x = kernel_.ports.load(code, 0, inOnlyRow(k));
      for (int v = 0; v < tile_.vectors; ++v) {
        const Register sum = sums[2 * v + place % 2];
        code.assign(sum, fma(x, weights[v], code.read(sum)));
      }
    };
    const int64_t groups = weight_.depth / group_, rest = weight_.depth % group_;
    code.loop("group", groups, [&](Expr group) { unpackGroup(group * group_, group_, add); });
    if (rest != 0) unpackGroup(groups * group_, rest, add);
    withStretch(code, panel_, weight_.columns, tile_.vectors, tile_.lanes, [&](const Stretch& stretch) {
      for (size_t v = 0; v < stretch.indices.size(); ++v) {
        kernel_.ports.store(code, inOnlyRow(stretch.indices[v]),
                            code.read(sums[2 * v]) + code.read(sums[2 * v + 1]), stretch.masks[v]);
      }
    });
  }

  void multiplyRows(Expr firstTile, Expr tiles, int64_t mostTiles) {
    LoopBuilder& code = *code_;
    const int width = tile_.columns();
    const Buffer unpacked =
        code.allocate("weights", DType::F32, Scope::Shared, roundUp(stretches_.size, group_) * width);
    const Buffer sums = code.allocate("sums", DType::F32, Scope::Shared, mostTiles * tile_.rows * width);
    code.loop("stretch", stretches_.count(), [&](Expr stretch) {
      const Expr first = stretches_.begin(stretch), length = stretches_.length(stretch);
      code.loop("group", ceilDiv(length, group_), [&](Expr group) {
        unpackGroup(first + group * group_, group_, [&](Expr k, int, const Exprs& weights) {
          for (int v = 0; v < tile_.vectors; ++v)
            code.store(unpacked, (k - first) * width + columnOf(v), weights[v]);
        });
      });
      code.loop("tile", tiles, [&](Expr local) {
        const Expr row = code.let("first_row", rowTiles_.begin(firstTile + local));
        rowTiles_.forHeight(code, firstTile + local, [&](int height) {
          RegisterTile tile(code, tile_.withRows(height));
          tile.accumulate(
              length,
              [&](int r, Expr k) { return kernel_.ports.load(code, 0, weight_.indexAt(row + r, first + k)); },
              [&](int v, Expr k) { return code.load(unpacked, k * width + columnOf(v)); });
          tile.spill(sums, local * tile_.rows * width, width, stretch > 0);
        });
      });
    });
    code.comment("epilogue");
    withStretch(code, panel_, weight_.columns, tile_.vectors, tile_.lanes, [&](const Stretch& stretch) {
      code.loop("tile", tiles, [&](Expr local) {
        code.loop("row", rowTiles_.height(firstTile + local), [&](Expr r) {
          for (int v = 0; v < std::ssize(stretch.indices); ++v) {
            const Expr sum = code.load(sums, (local * tile_.rows + r) * width + columnOf(v));
            kernel_.ports.store(code,
                                weight_.indexAt(rowTiles_.begin(firstTile + local) + r, stretch.indices[v]),
                                sum, stretch.masks[v]);
          }
        });
      });
    });
  }

  Kernel& kernel_;
  const LowBitWeight weight_;
  const TileShape tile_;
  const RowTiles rowTiles_;
  const int64_t group_;  ///< Steps that are unpacked with one load of the scales.
  const Chunks stretches_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Expr panel_;
};

class LowBitMatmul : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node&, const Target&) const override { return ""; }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    std::vector<Config> configs;
    for (const TileShape tile : TileShape::candidates(target, LowBitWeight(node).rows()->range.max)) {
      if (keepsItsLevels(tile, target)) configs.push_back(tile.withKnobs({}));
    }
    return configs;
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target& target) const override {
    return variedWithinRegisters(config, {}, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const LowBitWeight weight(node);
    const TileShape tile = TileShape::of(config, target);
    const int64_t rows = plannedRows(weight.rows()), blocks = divideUp(rows, kBlockRows);
    const auto panels = static_cast<double>(divideUp(weight.columns, tile.columns()));
    const double step = tile.cyclesPerStep(rows, target.cpu) + kUnpackingCycles * tile.vectors * blocks;
    return overlapped(panels * weight.depth * step, weight.bytes() / memoryBytesPerCycle(target.cpu)) *
           imbalance(panels * blocks, target.cpu) / kCyclesPerSecond;
  }

  // Each element of the input is read once for each panel, so a narrow one is widened beforehand.
  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val x = ops::cast(g.wrap(node.inputs[0]), DType::F32);
    return ops::cast(ops::withLowBitPanels(node, x, TileShape::of(node.choice.config, target).columns()),
                     node.output()->dtype());
  }

  std::optional<Ints> inputOrder(const Node&, int) const override { return Ints{}; }
  void schedule(Kernel& kernel) const override { LowBitSchedule(kernel).emit(); }

 private:
  // For each vector, a single row holds two sums, a word, a scale and an offset.
  static bool keepsItsLevels(TileShape tile, const Target& target) {
    return 5 * tile.vectors + 2 <= target.cpu.vectorRegisters;
  }
};

}  // namespace

std::unique_ptr<Implementation> lowBitMatmul(std::string name) {
  return std::make_unique<LowBitMatmul>(std::move(name), OpName("low_bit_matmul"));
}

}  // namespace kiln::cpu
