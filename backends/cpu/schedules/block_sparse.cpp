// A matmul or a 1x1 conv whose constant weight has been pruned, in block compressed sparse rows. A block is
// one input channel by one panel of output channels, which is one step of a register tile, so the dense inner
// loop simply skips the empty ones. Taller blocks are runs of these.
//
// Knobs: rows, vectors (the register tile, and so the block's width); block_panels (the panels in a task).
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/window.h"

namespace kiln::cpu {
namespace {

/// The weight as [inputs, outputs], whichever way the op stores it.
struct WeightMatrix {
  const Tensor& tensor;
  bool isConv;
  int64_t inputs, outputs;

  explicit WeightMatrix(const Node& node)
      : tensor(*node.inputs[1]->constant()),
        isConv(node.is("conv")),
        inputs(isConv ? tensor.shape()[1] : tensor.shape().end()[-2]),
        outputs(isConv ? tensor.shape()[0] : tensor.shape().back()) {}

  float at(int64_t input, int64_t output) const {
    return output < outputs ? tensor.as<float>()[isConv ? output * inputs + input : input * outputs + output]
                            : 0;
  }

  /// The input channels at which each panel has a block.
  std::vector<Ints> blocks(int64_t width) const {
    std::vector<Ints> panels(divideUp(outputs, width));
    for (int64_t input = 0; input < inputs; ++input) {
      for (int64_t output = 0; output < outputs; ++output) {
        Ints& panel = panels[output / width];
        if (at(input, output) != 0 && (panel.empty() || panel.back() != input)) panel.push_back(input);
      }
    }
    return panels;
  }

  // From a sample, so that dense weights cost the compile nothing.
  bool isMostlyZeros() const {
    constexpr int64_t kSamples = 1024;
    constexpr int64_t kScatter = 1000003;
    int64_t zeros = 0;
    for (int64_t i = 0; i < kSamples; ++i)
      zeros += tensor.as<float>()[i * kScatter % tensor.size()] == 0 ? 1 : 0;
    return 3 * zeros > kSamples;
  }
};

bool isPointwise(const Node& conv) {
  const Window window = Window::of(conv);
  const Shape& input = conv.inputs[0]->shape();
  return conv.integer("groups") == 1 && window.taps() == 1 && elementCount(window.strides) == 1 &&
         window.pads == Exprs(window.rank(), 0) && window.size == Shape(input.begin() + 2, input.end());
}

class SparseSchedule {
 public:
  explicit SparseSchedule(Kernel& kernel)
      : kernel_(kernel),
        axis_(kernel.node.integer("channel_axis")),
        positions_(withChannel(kernel.node.output()->shape(), 1)),
        channels_(kernel.node.inputs[0]->shape()[axis_]),
        columns_(kernel.node.output()->shape()[axis_]),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        rowTiles_(product(positions_), tile_.rows),
        panels_(Chunks::evenly(ceilDiv(columns_, tile_.columns()), kernel.knob("block_panels"))),
        leftStride_(roundUp(channels_, 2 * kFloatsPerLine) + kFloatsPerLine) {}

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
  Exprs withChannel(Exprs index, Expr channel) const {
    index[axis_] = channel;
    return index;
  }
  Exprs indexAt(Expr row, Expr channel) const { return withChannel(unflatten(row, positions_), channel); }
  Expr columnOf(int vector) const { return vector * tile_.lanes + laneIndex(tile_.lanes); }

  void copyRows(LoopBuilder& code, Expr firstRow, Expr height) {
    code.loop("row", height, [&](Expr r) {
      vectorLoop(code, "channel", channels_, tile_.lanes, [&](Expr channel, Expr mask) {
        code.store(left_, r * leftStride_ + channel,
                   kernel_.ports.load(code, 0, indexAt(firstRow + r, channel), mask));
      });
    });
  }

  void multiply(LoopBuilder& code, int rows, Expr panel) {
    const auto lookUp = [&](int table, Expr at) {
      return cast(DType::Index, kernel_.ports.load(code, table, {at}));
    };
    const Expr first = lookUp(3, panel);
    const Expr count = max(lookUp(3, panel + 1) - first, 0);
    RegisterTile sums(code, {rows, tile_.vectors, tile_.lanes});
    sums.accumulate(
        count, [&](int r, Expr k) { return code.load(left_, r * leftStride_ + lookUp(2, first + k)); },
        [&](int v, Expr k) { return kernel_.ports.load(code, 1, {first + k, columnOf(v)}); });
    sums.spill(sums_, 0);
  }

  void finishTile(LoopBuilder& code, Expr firstRow, Expr height, Expr panel) {
    withStretch(code, panel, columns_, tile_.vectors, tile_.lanes, [&](const Stretch& stretch) {
      code.loop("row", height, [&](Expr r) {
        for (int v = 0; v < std::ssize(stretch.indices); ++v) {
          const Expr sum = code.load(sums_, r * tile_.columns() + columnOf(v));
          kernel_.ports.store(code, indexAt(firstRow + r, stretch.indices[v]), sum, stretch.masks[v]);
        }
      });
    });
  }

  Kernel& kernel_;
  const int64_t axis_;
  const Shape positions_;
  const Expr channels_, columns_;
  const TileShape tile_;
  const RowTiles rowTiles_;
  const Chunks panels_;
  const Expr leftStride_;
  Buffer left_, sums_;
};

class BlockSparse : public Implementation {
 public:
  explicit BlockSparse(const std::string& op) : Implementation("cpu." + op + ".bsr", op) {}

  std::string refusal(const Node& node, const Target&) const override {
    if (node.inputs[1]->constant() == nullptr || node.output()->dtype() != DType::F32)
      return "the weight is not an f32 constant";
    if (node.is("conv") && !isPointwise(node)) return "the conv is not a plain 1x1";
    const WeightMatrix weight(node);
    if (weight.inputs * weight.outputs != weight.tensor.size()) return "the weight is a batch of matrices";
    return weight.isMostlyZeros() ? "" : "the weight has few zeros";
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const WeightMatrix weight(node);
    std::vector<Config> configs;
    for (const TileShape tile :
         TileShape::candidates(target, (node.output()->type.size() / weight.outputs)->range.max)) {
      const std::vector<Ints> panels = weight.blocks(tile.columns());
      const int64_t panelBytes =
          std::max<int64_t>(countOf(panels) / std::ssize(panels), 1) * tile.columns() * sizeof(float);
      const int64_t blockPanels =
          std::min(divideUp(target.cpu.l2Bytes / 2, panelBytes), divideUp(std::ssize(panels), 2));
      configs.push_back({{"rows", tile.rows}, {"vectors", tile.vectors}, {"block_panels", blockPanels}});
    }
    return configs;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    // Each step also waits for its channel's number.
    constexpr double kIndirection = 1.25;
    const WeightMatrix weight(node);
    const TileShape tile = TileShape::of(config, target);
    const std::vector<Ints> panels = weight.blocks(tile.columns());
    const auto blocks = static_cast<double>(countOf(panels));
    const double rows = typical(node.output()->type.size() / weight.outputs);
    const double copying =
        rows * divideUp(std::ssize(panels), config.at("block_panels")) * 2 * weight.inputs / tile.lanes;
    const double finishing = rows * std::ssize(panels) * (2.0 * tile.vectors + 8);
    const double multiplying = kIndirection * blocks * tile.cyclesPerStep(static_cast<int64_t>(rows));
    return overlapped(multiplying + copying + finishing,
                      blocks * tile.columns() * sizeof(float) / kMemoryBytesPerCycle) /
           kCyclesPerSecond;
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target& target) const override {
    return variedWithinRegisters(config, {{"block_panels", {1, 4, 16, 32, 64, 256}}}, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const WeightMatrix weight(node);
    const int64_t width = TileShape::of(node.choice.config, target).columns();
    const std::vector<Ints> panels = weight.blocks(width);
    const Tensor values(DType::F32, {countOf(panels), width});
    Ints channels;
    Ints starts = {0};
    for (int64_t panel = 0; panel < std::ssize(panels); ++panel) {
      for (const int64_t input : panels[panel]) {
        for (int64_t i = 0; i < width; ++i)
          values.as<float>()[channels.size() * width + i] = weight.at(input, panel * width + i);
        channels.push_back(input);
      }
      starts.push_back(std::ssize(channels));
    }
    const auto table = [&](const Ints& entries) {
      return g.constant(Tensor::ofInts(DType::I32, {std::ssize(entries)}, entries));
    };
    const Attrs attrs = {{"shape", node.output()->shape()},
                         {"channel_axis", int64_t{weight.isConv ? 1 : node.output()->rank() - 1}}};
    const Val result =
        g.add("sparse_product", {g.wrap(node.inputs[0]), g.constant(values), table(channels), table(starts)},
              attrs);
    result->producer->choice = node.choice;
    return result;
  }

  Layout outputLayout(const Node& node) const override {
    return op == "conv" ? Layout::channelsLast(node.output()->rank()) : Layout{};
  }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }
  void schedule(Kernel& kernel) const override { SparseSchedule(kernel).emit(); }

 private:
  static int64_t countOf(const std::vector<Ints>& panels) {
    int64_t count = 0;
    for (const Ints& panel : panels) count += std::ssize(panel);
    return count;
  }
};

}  // namespace

const Implementation* sparseConv() {
  static const BlockSparse implementation("conv");
  return &implementation;
}

const Implementation* sparseMatmul() {
  static const BlockSparse implementation("matmul");
  return &implementation;
}

}  // namespace kiln::cpu
