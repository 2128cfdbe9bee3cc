// Products with a pruned weight. A block is one step of a register tile, so the inner loop skips empty ones.
//
// Knobs: rows, vectors (the register tile, and so the block's width); block_panels (the panels in a task).
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/kernel/sparse.h"

namespace kiln::cpu {
namespace {

class SparseSchedule {
 public:
  explicit SparseSchedule(Kernel& kernel)
      : kernel_(kernel),
        product_(kernel),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        rowTiles_(product_.rows, tile_.rows),
        panels_(Chunks::evenly(ceilDiv(product_.columns, tile_.columns()), kernel.knob("block_panels"))),
        leftStride_(oddLines(product_.channels)) {}

  // Neighbouring tasks share their panels, which then stay in a thread's cache.
  void emit() {
    const Shape tasks = {panels_.count(), rowTiles_.count()};
    kernel_.stage("sparse", product(tasks), 1, [&](LoopBuilder& code, Expr block, Expr) {
      const Exprs task = unflatten(block, tasks);
      const Expr firstRow = code.let("first_row", rowTiles_.begin(task[1]));
      const Expr height = rowTiles_.height(task[1]);
      left_ = code.allocate("left", DType::F32, Scope::Shared, tile_.rows * leftStride_);
      sums_ = code.allocate("sums", DType::F32, Scope::Shared, tile_.rows * tile_.columns());
      copyRows(code, firstRow, height);
      code.loop("panel", panels_.length(task[0]), [&](Expr local) {
        const Expr panel = panels_.begin(task[0]) + local;
        rowTiles_.forHeight(code, task[1], [&](int rows) { multiply(code, rows, panel); });
        finishTile(code, firstRow, height, panel);
      });
    });
  }

 private:
  Expr columnOf(int vector) const { return vector * tile_.lanes + laneIndex(tile_.lanes); }

  void copyRows(LoopBuilder& code, Expr firstRow, Expr height) {
    code.loop("row", height, [&](Expr r) {
      vectorLoop(code, "channel", product_.channels, tile_.lanes, [&](Expr channel, Expr mask) {
        code.store(left_, r * leftStride_ + channel,
                   kernel_.ports.load(code, 0, product_.indexAt(firstRow + r, channel), mask));
      });
    });
  }

  void multiply(LoopBuilder& code, int rows, Expr panel) {
    const Expr first = product_.firstBlock(code, panel);
    const Expr count = max(product_.firstBlock(code, panel + 1) - first, 0);
    RegisterTile sums(code, tile_.withRows(rows));
    sums.accumulate(
        count,
        [&](int r, Expr k) {
          return code.load(left_, r * leftStride_ + product_.channelOf(code, first + k));
        },
        [&](int v, Expr k) { return product_.weightsOf(code, first + k, columnOf(v)); });
    sums.spill(sums_, 0, tile_.columns());
  }

  void finishTile(LoopBuilder& code, Expr firstRow, Expr height, Expr panel) {
    withStretch(code, panel, product_.columns, tile_.vectors, tile_.lanes, [&](const Stretch& stretch) {
      code.loop("row", height, [&](Expr r) {
        for (int v = 0; v < std::ssize(stretch.indices); ++v) {
          const Expr sum = code.load(sums_, r * tile_.columns() + columnOf(v));
          kernel_.ports.store(code, product_.indexAt(firstRow + r, stretch.indices[v]), sum,
                              stretch.masks[v]);
        }
      });
    });
  }

  Kernel& kernel_;
  const SparseProduct product_;
  const TileShape tile_;
  const RowTiles rowTiles_;
  const Chunks panels_;
  const Expr leftStride_;
  Buffer left_, sums_;
};

class BlockSparse : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target&) const override { return SparseWeight::refusal(node); }

  Hazard hazard() const override { return Hazard::NonFinite; }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const SparseWeight weight(node);
    std::vector<Config> configs;
    for (const TileShape tile :
         TileShape::candidates(target, (node.output()->type.size() / weight.outputs)->range.max)) {
      const int64_t panels = divideUp(weight.outputs, tile.columns());
      const int64_t panelBytes =
          std::max<int64_t>(static_cast<int64_t>(weight.blockCount(tile.columns())) / panels, 1) *
          tile.columns() * sizeof(float);
      const int64_t blockPanels =
          std::min(divideUp(target.cpu.l2BytesPerThread() / 2, panelBytes), divideUp(panels, 2));
      configs.push_back(tile.withKnobs({{"block_panels", blockPanels}}));
    }
    return configs;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    // Each step also waits for its channel's number.
    constexpr double kIndirection = 1.25;
    const SparseWeight weight(node);
    const TileShape tile = TileShape::of(config, target);
    const int64_t panels = divideUp(weight.outputs, tile.columns());
    const double blocks = weight.blockCount(tile.columns());
    const double rows = typical(node.output()->type.size() / weight.outputs);
    const double copying =
        rows * divideUp(panels, config.at("block_panels")) * 2 * weight.inputs / tile.lanes;
    const double finishing = rows * panels * (2.0 * tile.vectors + 8);
    const double multiplying =
        kIndirection * blocks * tile.cyclesPerStep(static_cast<int64_t>(rows), target.cpu);
    const double weights = blocks * tile.columns() * sizeof(float) / memoryBytesPerCycle(target.cpu);
    const double tasks = std::ceil(rows / tile.rows) * divideUp(panels, config.at("block_panels"));
    return productSeconds(node, overlapped(multiplying + copying + finishing, weights), tasks, target.cpu);
  }

  double arithmeticShare(const Node& node, const Target&) const override {
    const int64_t axis = node.integer("channel_axis");
    return typical(node.inputs[1]->type.size()) /
           typical(node.inputs[0]->shape()[axis] * node.output()->shape()[axis]);
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target& target) const override {
    return variedWithinRegisters(config, {{"block_panels", {1, 4, 16, 32, 64, 256}}}, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    return SparseWeight(node).pack(g, TileShape::of(node.choice.config, target).columns());
  }

  Layout outputLayout(const Node& node) const override {
    return op == "conv" ? Layout::channelsLast(node.output()->rank()) : Layout{};
  }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }
  void schedule(Kernel& kernel) const override { SparseSchedule(kernel).emit(); }
};

}  // namespace

std::unique_ptr<Implementation> blockSparse(std::string name, OpName op) {
  return std::make_unique<BlockSparse>(std::move(name), op);
}

}  // namespace kiln::cpu
