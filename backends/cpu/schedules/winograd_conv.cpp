// When Winograd is legal on a CPU, and which tile and blocking it should use.
#include <cmath>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/winograd.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/support/text.h"

namespace kiln::cpu {
namespace {

// Half of what one layer is allowed, since the estimate is of a typical input.
constexpr double kMostError = 5e-6;
constexpr double kFloatRoundoff = 0x1p-24;
constexpr double kFloat = sizeof(float);
// The unrolled transforms are long, and start cold. This keeps a tiny conv, which has nothing to gain, exact.
constexpr double kStartingCycles = 3000;
// A second launch, and the wait between the two.
constexpr double kStagingCycles = 40000;

constexpr TileKnobs kTile{"tile"};

// No input can take a sum of the constant I8 weight further from zero than this.
int64_t largestSum(const Tensor& weight) {
  const int64_t length = weight.size() / weight.shape()[0];
  int64_t largest = 0;
  for (int64_t filter = 0; filter < weight.shape()[0]; ++filter) {
    std::array<int64_t, 2> bySign{};
    for (const int8_t w : weight.as<int8_t>().subspan(filter * length, length)) {
      bySign[0] += std::max<int>(w, 0);
      bySign[1] -= std::min<int>(w, 0);
    }
    largest = std::max({largest, bySign[0], bySign[1]});
  }
  return largest * 255;
}

std::vector<Ints> accurateTiles(const Node& node) {
  const Window window = Window::of(node);
  const int64_t largest = isIntegerProduct(node) ? largestSum(*node.inputs[1]->constant()) : 0;
  std::vector<Ints> tiles = winogradTiles(window);
  std::erase_if(tiles, [&](const Ints& tile) {
    const WinogradTiling tiling(tile, window.kernel);
    if (isIntegerProduct(node)) return !tiling.isExactOnBytes(largest);
    return tiling.error(node.inputs[1]->shape()[1].value() * elementCount(tiling.taps()), kFloatRoundoff) >
           kMostError;
  });
  return tiles;
}

/// A layer under one tiling, at typical sizes.
struct Layer {
  double tiles, points, depth, outputChannels;
  /// Vectors that the passes over one tile read and write.
  double inputMoves = 0, outputMoves = 0;

  Layer(const Node& node, const Ints& tile)
      : tiles(typical(node.output()->shape()[0])), outputChannels(typical(node.output()->shape()[1])) {
    const Window window = Window::of(node);
    const WinogradTiling tiling(tile, window.kernel);
    points = static_cast<double>(elementCount(tiling.points()));
    depth = typical(node.inputs[0]->shape()[1] * elementCount(tiling.taps()));
    double remaining = points;
    for (int axis = 0; axis < window.rank(); ++axis) {
      const WinogradAxis& along = tiling.axes[axis];
      tiles *= typical(ceilDiv(window.size[axis], along.tile));
      if (!along.isTransformed()) continue;
      inputMoves += points;
      outputMoves += remaining;
      remaining *= static_cast<double>(along.tile) / static_cast<double>(along.points());
    }
  }
};

struct Blocking {
  TileShape tile;
  int64_t blockTiles;
  bool staged;
};

double secondsOf(const Layer& layer, const Blocking& blocking, const CpuSpec& cpu) {
  const auto [tile, blockTiles, staged] = blocking;
  const double steps = layer.depth / tile.dot().depth;
  const double operandBytes = bytesOf(tile.dot().left);
  const double panels = std::ceil(layer.outputChannels / tile.columns());
  const double rowTiles = std::ceil(layer.tiles / tile.rows);
  // Planned for a few threads, each of which needs a block of its own unless the panels are shared out.
  const double threads = staged ? 1 : 2;
  const double blocks = std::ceil(rowTiles / blockTiles / threads) * threads;
  const double idle = blocks > rowTiles ? 2 : 1;

  const double multiplying =
      layer.points * panels * (steps * tile.cyclesPerStep(layer.tiles) + rowTiles * 25);
  const double transforming = layer.tiles * 2 *
                              (layer.inputMoves * std::ceil(layer.depth * operandBytes / cpu.vectorBytes) +
                               layer.outputMoves * panels * tile.vectors);

  const double weightBytes = layer.points * layer.depth * panels * tile.columns() * operandBytes;
  const double inputBytes = layer.points * layer.tiles * layer.depth * operandBytes;
  const double sumBytes = layer.points * layer.tiles * tile.columns() * kFloat;
  const auto spilled = [&](double bytes) {
    return std::clamp(bytes / blocks / cpu.l2Bytes * 2 - 1, 0.0, 1.0);
  };
  // Each thread's first block waits for all the weights to come from memory.
  const double streaming =
      weightBytes * threads / kMemoryBytesPerCycle +
      (weightBytes * (blocks - threads) + inputBytes * panels * spilled(inputBytes)) / kL3BytesPerCycle;
  // A staged input passes from core to core, which is as slow as going to memory and back.
  const double handing = staged ? kStagingCycles + 2 * inputBytes / kMemoryBytesPerCycle
                                : inputBytes * spilled(inputBytes) / kL3BytesPerCycle;
  const double stalling = handing + sumBytes * panels * spilled(2 * sumBytes) / kL3BytesPerCycle;
  return (kStartingCycles + idle * (overlapped(multiplying, streaming) + transforming + stalling)) /
         kCyclesPerSecond;
}

Blocking bestBlocking(const Layer& layer, const std::vector<TileShape>& shapes, bool staged,
                      const CpuSpec& cpu) {
  std::vector<Blocking> all;
  for (const TileShape shape : shapes) {
    if (shape.rows < 4) continue;
    for (const int64_t blockTiles : {2, 3, 4, 6, 9, 16}) all.push_back({shape, blockTiles, staged});
  }
  return std::ranges::min(all, {}, [&](const Blocking& each) { return secondsOf(layer, each, cpu); });
}

class WinogradConv : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target&) const override {
    const Window window = Window::of(node);
    if (isIntegerProduct(node)) {
      if (node.inputs[1]->constant() == nullptr) return "only a constant weight bounds the sums";
      if (node.inputs[1]->shape()[1] % 2 != 0) return "the input channels do not pair up";
    } else if (node.output()->dtype() != DType::F32) {
      return "transformed weights need the precision of f32";
    }
    if (node.integer("groups") != 1) return "the conv is grouped";
    if (!isStatic(node.inputs[1]->shape())) return "the weight's shape is symbolic";
    if (window.rank() > 4) return "the conv has more than four spatial axes";
    if (winogradTiles(window).empty())
      return "no axis has stride 1, dilation 1 and a kernel size from 2 to 7";
    return accurateTiles(node).empty() ? "no tile is accurate enough" : "";
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const Dot dot = isIntegerProduct(node) ? halfwordDot(target.cpu) : Dot::Fma;
    std::vector<Config> configs;
    const std::vector<TileShape> shapes = TileShape::candidates(target, INT32_MAX, dot);
    // A 3-D conv has some two hundred tiles, so each offers only its best blocking, staged and not.
    for (const Ints& tile : accurateTiles(node)) {
      const Layer layer(node, tile);
      for (const bool staged : {false, true}) {
        const Blocking best = bestBlocking(layer, shapes, staged, target.cpu);
        configs.push_back(kTile.with(
            best.tile.withKnobs({{"block_tiles", best.blockTiles}, {"staged", staged ? 1 : 0}}), tile));
      }
    }
    return configs;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const Layer layer(node, kTile.of(config));
    const TileShape tile = TileShape::of(config, target);
    return secondsOf(layer, {tile, config.at("block_tiles"), config.at("staged") != 0}, target.cpu);
  }

  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const override {
    std::vector<Config> configs = variedWithinRegisters(
        config, {{"block_tiles", {1, 2, 3, 4, 5, 6, 9, 12, 16, 32}}, {"staged", {0, 1}}}, target);
    const Ints current = kTile.of(config);
    for (const Ints& tile : accurateTiles(node)) {
      int changes = 0;
      for (size_t axis = 0; axis < tile.size(); ++axis) changes += tile[axis] != current[axis] ? 1 : 0;
      if (changes == 1) configs.push_back(kTile.with(config, tile));
    }
    return configs;
  }

  std::string variant(const Config& config) const override { return ".f" + join(kTile.of(config), "x"); }

  double weightGrowth(const Node& node, const Config& config) const override {
    const Layer layer(node, kTile.of(config));
    const double widening = isIntegerProduct(node) ? 2 : 1;
    return widening * layer.points * layer.depth * layer.outputChannels /
           typical(node.inputs[1]->type.size());
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Ints tile = kTile.of(node.choice.config);
    const TileShape shape = TileShape::of(node.choice.config, target);
    const DotProduct& dot = shape.dot();
    Val weight =
        ops::winogradWeightTransform(ops::cast(g.wrap(node.inputs[1]), dot.right), tile, shape.columns());
    if (dot.depth > 1) weight = ops::interleaveRows(weight, dot.depth);
    return ops::withPreparedWeight("winograd_conv", node, weight, {{"tile", tile}});
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? outputLayout(node).order : Ints{};
  }
  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }
  void schedule(Kernel& kernel) const override { scheduleWinograd(kernel); }
};

}  // namespace

const Implementation* winogradConv() {
  static const WinogradConv implementation("cpu.conv.winograd", "conv");
  return &implementation;
}

const Implementation* integerWinogradConv() {
  static const WinogradConv implementation("cpu.conv.winograd.int8", "integer_conv");
  return &implementation;
}

}  // namespace kiln::cpu
