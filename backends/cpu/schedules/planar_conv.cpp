// A 1x1 conv with positions in the lanes, for the head of a network. It wastes no lanes on a few classes, and
// it writes each class as a plane of its own, which is the layout that the caller's tensor has.
//
// A task packs a run of positions into panels. The rows of a register tile are output channels, and each tile
// sweeps the whole run, so that the stores form a few long streams.
//
// Knobs: rows, vectors (the register tile); block_panels (the panels in a run).
#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/panel.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::cpu {
namespace {

// A page of each plane: the prefetchers stop at its end anyway.
constexpr int64_t kLongestRun = 1024;
// Far enough for memory, and near enough that planes which share their cache sets do not evict each other.
constexpr int64_t kPanelsAhead = 2;

void schedulePlanar(Kernel& kernel) {
  const ConvShape conv(kernel.node);
  const TileShape tile = TileShape::of(kernel.node.choice.config, kernel.target);
  const Shape plane = conv.window.size;
  const Chunks panels{product(plane), tile.columns()};
  const Chunks runs{panels.count(), kernel.knob("block_panels")};
  const RowTiles rowTiles(conv.outPerGroup, tile.rows);
  const Expr panelSize = panelDepth(conv.inPerGroup, tile.lanes) * tile.columns();

  kernel.stage("planes", conv.input[0] * runs.count(), 1, [&](LoopBuilder& code, Expr task, Expr) {
    const Expr sample = task / runs.count(), run = code.let("run", task % runs.count());
    const auto indexAt = [&](Expr channel, Expr position) {
      return joined({sample, channel}, unflatten(position, plane));
    };
    const Buffer packed = code.allocate("panels", DType::F32, Scope::Shared, runs.size * panelSize);
    const Buffer sums = code.allocate("sums", DType::F32, Scope::Shared, tile.rows * tile.columns());
    code.loop("panel", runs.length(run), [&](Expr local) {
      const Expr panel = runs.begin(run) + local;
      const auto source = [&](Expr k, Expr column) { return indexAt(k, panels.begin(panel) + column); };
      packPanel(code, kernel.ports, {0, conv.inPerGroup, panels.length(panel), source}, packed,
                local * panelSize, tile.columns(), tile.lanes);
    });
    code.loop("row_tile", rowTiles.count(), [&](Expr rowTile) {
      const Expr row = code.let("row", rowTiles.begin(rowTile));
      code.loop("panel", runs.length(run), [&](Expr local) {
        const Expr panel = runs.begin(run) + local;
        code.loop(
            "row", tile.rows,
            [&](Expr r) {
              for (int column = 0; column < tile.columns(); column += kFloatsPerLine)
                prefetchMoving(
                    code,
                    kernel.ports.accessesAfter(indexAt(row + r, panels.begin(panel + kPanelsAhead) + column)),
                    r, Cache::L1);
            },
            tile.rows);
        rowTiles.forHeight(code, rowTile, [&](int height) {
          RegisterTile product(code, tile.withRows(height));
          product.accumulate(
              conv.inPerGroup,
              [&](int r, Expr k) {
                return kernel.ports.load(code, 1, joined({row + r, k}, Exprs(plane.size(), 0)));
              },
              [&](int v, Expr k) {
                return code.load(
                    packed, local * panelSize + k * tile.columns() + v * tile.lanes + laneIndex(tile.lanes));
              });
          product.spill(sums, 0, tile.columns());
        });
        code.loop("row", rowTiles.height(rowTile), [&](Expr r) {
          vectorLoop(
              code, "position", panels.length(panel), tile.lanes,
              [&](Expr position, Expr mask) {
                kernel.ports.store(code, indexAt(row + r, panels.begin(panel) + position),
                                   code.load(sums, r * tile.columns() + position), mask);
              },
              tile.vectors);
        });
      });
    });
  });
}

class PlanarConv : public Implementation {
 public:
  PlanarConv() : Implementation("cpu.conv.planar", "conv") {}

  std::string refusal(const Node& node, const Target&) const override {
    if (!ConvShape::isKnown(node)) return "the weight's shape is symbolic";
    const ConvShape conv(node);
    const bool keepsPositions = conv.window.size == Shape(conv.input.begin() + 2, conv.input.end()) &&
                                conv.window.pads == Exprs(conv.window.rank(), 0) &&
                                elementCount(conv.window.strides) == 1;
    if (conv.window.taps() != 1 || conv.groups != 1 || !keepsPositions) return "the conv is not pointwise";
    return refuseUnlessSingle(node);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    std::vector<Config> configs;
    for (const TileShape tile : TileShape::candidates(target, conv.outPerGroup)) {
      const int64_t fitting = target.cpu.l2BytesPerThread() / 4 / (conv.inPerGroup * sizeof(float));
      const int64_t share = static_cast<int64_t>(typical(conv.rows())) / (4 * target.cpu.threads);
      configs.push_back(
          tile.withKnobs({{"block_panels",
                           std::max<int64_t>(1, std::min({kLongestRun, fitting, share}) / tile.columns())}}));
    }
    return configs;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    // For each vector: a load, its prologue, four shuffles and two stores; and a round trip through `sums`.
    constexpr double kPackingCycles = 8, kStoringCycles = 4;
    // Panels come from L2 and not L1, and the weights are read unpacked.
    constexpr double kSlowerThanDirect = 1.15;
    const ConvShape conv(node);
    const TileShape tile = TileShape::of(config, target);
    const double panels = typical(conv.input[0] * ceilDiv(product(conv.window.size), tile.columns()));
    const double cycles =
        kSlowerThanDirect * conv.inPerGroup * tile.cyclesPerStep(conv.outPerGroup, target.cpu) +
        tile.vectors * (kPackingCycles * conv.inPerGroup + kStoringCycles * conv.outPerGroup);
    const double weights = typical(node.inputs[1]->type.byteSize()) / memoryBytesPerCycle(target.cpu);
    return (panels * cycles * imbalance(std::ceil(panels / config.at("block_panels")), target.cpu) +
            weights) /
           kCyclesPerSecond;
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target& target) const override {
    return variedWithinRegisters(config, {{"block_panels", {1, 2, 4, 8, 16, 32, 64}}}, target);
  }

  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }
  void schedule(Kernel& kernel) const override { schedulePlanar(kernel); }
};

}  // namespace

const Implementation* planarConv() {
  static const PlanarConv implementation;
  return &implementation;
}

}  // namespace kiln::cpu
