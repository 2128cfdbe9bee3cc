// Attention whose scores never leave L1.
//
// A task takes a block of one head's queries, and walks over the keys in chunks. It packs a chunk's keys and
// values into panels. Then, one register tile of queries at a time, it multiplies out the scores, turns them
// into weights, and adds the weighted values to the results. Weights are relative to the largest score so
// far, so when that rises, what has been gathered is scaled down (Milakov and Gimelshein, arXiv:1805.02867).
#include <cmath>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/panel.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"

namespace kiln::cpu {
namespace {

// A register tile's scores then take 12 KB.
constexpr int64_t kLongestChunk = 512;
// With this many queries, packing a chunk is a few percent of the work on it.
constexpr int64_t kMostQueries = 384;

class AttentionSchedule {
 public:
  explicit AttentionSchedule(Kernel& kernel)
      : kernel_(kernel),
        ports_(kernel.ports),
        output_(kernel.node.output()->shape()),
        depth_(kernel.node.inputs[0]->shape().back().value()),
        width_(output_.back().value()),
        scoreTile_(TileShape::candidates(kernel.target, output_.end()[-2]->range.max, floatDot(),
                                         6)[kernel.target.cpu.vectorRegisters > 16 ? 1 : 0]),
        valueTile_(scoreTile_),
        lanes_(scoreTile_.lanes) {
    valueTile_.vectors =
        static_cast<int>(divideUp(divideUp(width_, lanes_), divideUp(width_, scoreTile_.columns())));
    resultStride_ = roundUp(width_, valueTile_.columns());
    // A chunk's keys and values take a quarter of L2, and so do a block's queries and results.
    const int64_t fitting = kernel.target.cpu.l2BytesPerThread() / 4 / ((depth_ + width_) * sizeof(float));
    const Expr keys = kernel.node.inputs[1]->shape().back();
    keys_ = Chunks::evenly(keys,
                           std::clamp<int64_t>(fitting, scoreTile_.columns(), kLongestChunk) /
                               scoreTile_.columns() * scoreTile_.columns(),
                           scoreTile_.columns());
    scoreStride_ = roundUp(keys_.size, scoreTile_.columns());
    mostQueries_ = std::clamp<int64_t>(fitting, 8 * scoreTile_.rows, kMostQueries);
  }

  void emit() {
    const Shape heads(output_.begin(), output_.end() - 2);
    const Expr queries = output_.end()[-2];
    // Queries are cut finer only to give each thread a few tasks.
    const Expr wanted =
        min(ceilDiv(4 * kernel_.threads, max(product(heads), 1)), ceilDiv(queries, 8 * scoreTile_.rows));
    const Shares blocks{queries,
                        kernel_.parameter("query_blocks", max(ceilDiv(queries, mostQueries_), wanted))};
    kernel_.stage("attention", product(heads) * blocks.count, 1, [&](LoopBuilder& code, Expr task, Expr) {
      code_ = &code;
      head_.clear();
      for (const Expr place : unflatten(task / blocks.count, heads)) head_.push_back(code.let("head", place));
      firstQuery_ = code.let("first_query", blocks.begin(task % blocks.count));
      queries_ = code.let("queries", blocks.end(task % blocks.count) - firstQuery_);
      allocateScratch();
      code.loop("query", queries_, [&](Expr query) { beginQuery(query); });
      code.loop("chunk", keys_.count(), [&](Expr chunk) {
        attendToChunk(keys_.begin(chunk), code.let("keys", keys_.length(chunk)));
      });
      code.loop("query", queries_, [&](Expr query) { finishQuery(query); });
    });
  }

 private:
  Exprs indexIn(int input, Expr row, Expr column) const {
    return broadcastIndex(joined(head_, {row, column}), kernel_.node.inputs[input]->shape());
  }
  Expr lane() const { return laneIndex(lanes_); }
  Expr queryStride() const { return oddLines(depth_); }
  Expr keyPanelSize() const { return panelDepth(depth_, lanes_) * scoreTile_.columns(); }
  Expr valuePanelSize() const { return panelDepth(keys_.size, lanes_) * valueTile_.columns(); }

  void allocateScratch() {
    const auto scratch = [&](const char* name, Expr size) {
      return code_->allocate(name, DType::F32, Scope::Shared, size);
    };
    const int64_t rows = mostQueries_ + scoreTile_.rows;
    scaledQueries_ = scratch("queries", rows * queryStride());
    results_ = scratch("results", rows * resultStride_);
    largest_ = scratch("largest", rows);
    totals_ = scratch("totals", rows * lanes_);
    keyPanels_ = scratch("keys", scoreStride_ / scoreTile_.columns() * keyPanelSize());
    valuePanels_ = scratch("values", resultStride_ / valueTile_.columns() * valuePanelSize());
    scores_ = scratch("scores", scoreTile_.rows * scoreStride_);
  }

  void beginQuery(Expr query) {
    LoopBuilder& code = *code_;
    vectorLoop(code, "k", depth_, lanes_, [&](Expr k, Expr mask) {
      code.store(
          scaledQueries_, query * queryStride() + k,
          ports_.load(code, 0, indexIn(0, firstQuery_ + query, k), mask) * kernel_.node.get<double>("scale"));
    });
    vectorLoop(code, "column", resultStride_, lanes_,
               [&](Expr column, Expr) { code.store(results_, query * resultStride_ + column, 0.0); });
    code.store(largest_, query, -INFINITY);
    code.store(totals_, query * lanes_ + lane(), 0.0);
  }

  void attendToChunk(Expr firstKey, Expr keys) {
    LoopBuilder& code = *code_;
    const Chunks keyPanels{keys, scoreTile_.columns()}, valuePanels{width_, valueTile_.columns()};
    code.comment("pack the keys and the values");
    code.loop("panel", keyPanels.count(), [&](Expr panel) {
      const auto source = [&](Expr k, Expr column) {
        return indexIn(1, k, firstKey + keyPanels.begin(panel) + column);
      };
      packPanel(code, ports_, {1, depth_, keyPanels.length(panel), source}, keyPanels_,
                panel * keyPanelSize(), scoreTile_.columns(), lanes_);
    });
    code.loop("panel", valuePanels.count(), [&](Expr panel) {
      const auto source = [&](Expr key, Expr column) {
        return indexIn(2, firstKey + key, valuePanels.begin(panel) + column);
      };
      packPanel(code, ports_, {2, keys, valuePanels.length(panel), source}, valuePanels_,
                panel * valuePanelSize(), valueTile_.columns(), lanes_);
    });

    const RowTiles rowTiles(queries_, scoreTile_.rows);
    code.loop("row_tile", rowTiles.count(), [&](Expr rowTile) {
      const Expr first = code.let("first_row", rowTiles.begin(rowTile));
      // Runs `finish` on the product of rows that lie `stride` apart with each of some panels.
      const auto multiply = [&](TileShape tile, const Buffer& rows, Expr offset, Expr stride, Expr depth,
                                const Buffer& panels, Expr count, Expr size, auto finish) {
        code.loop("panel", count, [&](Expr panel) {
          rowTiles.forPaddedHeight(code, rowTile, [&](int height) {
            RegisterTile sums(code, tile.withRows(height));
            sums.accumulate(
                depth, [&](int r, Expr k) { return code.load(rows, offset + r * stride + k); },
                [&](int v, Expr k) {
                  return code.load(panels, panel * size + k * tile.columns() + v * lanes_ + lane());
                });
            finish(sums, panel * tile.columns());
          });
        });
      };
      code.comment("scores");
      multiply(scoreTile_, scaledQueries_, first * queryStride(), queryStride(), depth_, keyPanels_,
               keyPanels.count(), keyPanelSize(),
               [&](RegisterTile& sums, Expr column) { sums.spill(scores_, column, scoreStride_); });
      code.loop("row", rowTiles.height(rowTile),
                [&](Expr r) { weighScores(first + r, r * scoreStride_, firstKey, keys); });
      code.comment("weighted values");
      multiply(valueTile_, scores_, 0, scoreStride_, keys, valuePanels_, valuePanels.count(),
               valuePanelSize(), [&](RegisterTile& sums, Expr column) {
                 sums.spill(results_, first * resultStride_ + column, resultStride_, true);
               });
    });
  }

  // A NaN need not win the maximum, since it spoils the total anyway.
  void weighScores(Expr query, Expr row, Expr firstKey, Expr keys) {
    LoopBuilder& code = *code_;
    code.comment("softmax");
    const Expr before = code.load(largest_, query);
    const Register largest = code.declare("largest", before, lanes_);
    vectorLoop(
        code, "key", keys, lanes_,
        [&](Expr key, Expr mask) {
          Expr score = code.load(scores_, row + key);
          const bool hasBias = kernel_.node.inputs.size() > 3;
          if (hasBias)
            score = score + ports_.load(code, 3, indexIn(3, firstQuery_ + query, firstKey + key), mask);
          score = select(mask, score, -INFINITY);
          if (hasBias || mask != true) code.store(scores_, row + key, score);
          code.assign(largest, max(score, code.read(largest)));
        },
        2);
    const Expr after =
        code.let("largest", acrossLanes(code.read(largest), [](Expr a, Expr b) { return max(a, b); }));
    code.store(largest_, query, after);
    // While every key so far is masked out, their weights must be 0 and not NaN.
    const Expr origin = code.let("origin", select(eq(after, -INFINITY), 0, after));
    const Register total = code.declare("total", constant(DType::F32, 0), lanes_);
    if (keys_.count() != 1) {
      const Expr shrink = code.let("shrink", apply(Op::Exp, {before - origin}));
      code.assign(total, code.load(totals_, query * lanes_ + lane()) * shrink);
      vectorLoop(code, "column", resultStride_, lanes_, [&](Expr column, Expr) {
        code.store(results_, query * resultStride_ + column,
                   code.load(results_, query * resultStride_ + column) * shrink);
      });
    }
    code.loop(
        "vector", ceilDiv(keys, lanes_),
        [&](Expr vector) {
          const Expr weight = apply(Op::Exp, {code.load(scores_, row + vector * lanes_ + lane()) - origin});
          code.store(scores_, row + vector * lanes_ + lane(), weight);
          code.assign(total, code.read(total) + weight);
        },
        2);
    code.store(totals_, query * lanes_ + lane(), code.read(total));
  }

  void finishQuery(Expr query) {
    LoopBuilder& code = *code_;
    const Expr total = acrossLanes(code.load(totals_, query * lanes_ + lane()), std::plus());
    // With no keys at all, the product is an empty sum.
    const Expr scale = code.let("scale", select(eq(keys_.total, 0), 0, 1 / total));
    vectorLoop(code, "column", width_, lanes_, [&](Expr column, Expr mask) {
      ports_.store(code, joined(head_, {firstQuery_ + query, column}),
                   code.load(results_, query * resultStride_ + column) * scale, mask);
    });
  }

  Kernel& kernel_;
  Ports& ports_;
  const Shape output_;
  const int64_t depth_, width_;  ///< Of a key, and of a value.
  const TileShape scoreTile_;
  TileShape valueTile_;
  const int lanes_;
  Chunks keys_;
  Expr scoreStride_, resultStride_;
  int64_t mostQueries_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs head_;
  Expr firstQuery_, queries_;
  Buffer scaledQueries_, results_, largest_, totals_, keyPanels_, valuePanels_, scores_;
};

class FusedAttention : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target&) const override {
    const Shape sizes = {node.inputs[0]->shape().back(), node.output()->shape().back()};
    if (!isStatic(sizes) || product(sizes) == 0) return "a head's size is symbolic or zero";
    return refuseUnlessSingle(node);
  }
  std::vector<Config> configs(const Node&, const Target&) const override { return {{}}; }
  double seconds(const Node& node, const Config&, const Target& target) const override {
    return flopsOf(node) / (2 * floatLanes(target) * floatDot().perCycle(target.cpu)) / kCyclesPerSecond;
  }

  // The heads of one token lie side by side, which is how the next projection reads them.
  Layout outputLayout(const Node& node) const override {
    return node.output()->rank() == 4 ? Layout::ordered({0, 2, 1, 3}) : Layout{};
  }
  Prologue prologue(const Node&, int) const override { return Prologue::Elementwise; }
  void schedule(Kernel& kernel) const override { AttentionSchedule(kernel).emit(); }
};

}  // namespace

std::unique_ptr<Implementation> fusedAttention(std::string name) {
  return std::make_unique<FusedAttention>(std::move(name), OpName("attention"));
}

}  // namespace kiln::cpu
