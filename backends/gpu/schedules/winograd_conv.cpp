// Winograd conv of any rank, in three stages: transform the input, multiply at each point, transform back.
//
//   products[point][tile][out] = transformed[point][tile][tap, channel] x weights[point][tap, channel][out]
//
// The taps are those of the axes that are not transformed. The GEMM's rows are the tiles, of which a volume
// has far more than it has channels. The tiles go in rounds of `chunk`, which bounds the two workspaces. A
// small chunk keeps them in the L2 cache, and costs more launches.
#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "backends/gpu/schedules/gemm_costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/tile_transform.h"
#include "backends/gpu/schedules/winograd_tiles.h"
#include "lib/ir/conversion.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kLeastChunk = 16;
constexpr int64_t kMostScratchBytes = 256 << 20;

/// A fixed number of tiles is shared out evenly, so that the last chunk is not nearly empty.
Expr chunkSize(Expr tiles, int64_t most) {
  return tiles.isConst() ? ceilDiv(tiles, ceilDiv(tiles, most)) : min(tiles, most);
}

/// A power of two that the input transform cannot magnify any value by.
double largestGain(const WinogradTiling& tiling) {
  return std::exp2(std::ceil(std::log2(tiling.largestGain(&WinogradMatrices::input, DType::F32))));
}

class WinogradStages {
 public:
  WinogradStages(Kernel& kernel, Arithmetic arithmetic)
      : kernel_(kernel),
        arithmetic_(arithmetic),
        places_{kernel},
        conv_(places_.conv),
        gain_(arithmetic.staged == DType::F16 ? largestGain(conv_.tiling) : 1),
        tiles_(chunkSize(conv_.tiles(), kernel.knob("chunk"))),
        firstTile_(kernel.repeat(ceilDiv(conv_.tiles(), kernel.knob("chunk"))) * tiles_),
        transformed_(kernel.workspace("transformed", arithmetic.staged, conv_.points * tiles_ * conv_.depth)),
        products_(kernel.workspace("products", DType::F32, conv_.points * tiles_ * conv_.outPerGroup)) {}

  void transformInput() {
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr mask) {
      return places_.loadInput(code, unflatten(firstTile_ + item / conv_.depth, conv_.grid),
                               item % conv_.depth, position, mask && exists(item / conv_.depth));
    };
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr value, Expr mask) {
      code.store(transformed_, places_.numberOf(point) * tiles_ * conv_.depth + item,
                 arithmetic_.narrow(value * (1 / gain_)), mask);
    };
    scheduleTileTransform(kernel_, "input",
                          {places_.matrices(&WinogradMatrices::input), tiles_ * conv_.depth, load, store});
  }

  void multiply() {
    const auto load = [&](LoopBuilder& code, Expr point, Expr tile, Expr k, Expr lane, Expr mask) {
      return fromStorage(code.load(transformed_, (point * tiles_ + tile) * conv_.depth + k + lane, mask),
                         arithmetic_.staged);
    };
    const auto store = [&](LoopBuilder& code, Expr point, Expr tile, Expr channel, Expr value, Expr mask) {
      code.store(products_, (point * tiles_ + tile) * conv_.outPerGroup + channel, value, mask);
      return Stored{value, mask};
    };
    const GemmOperand weights = panelsOfWeights(
        kernel_, arithmetic_,
        [](Expr point, Expr panel, Expr k, Expr column) { return Exprs{panel, point, k, column}; });
    scheduleGemm(kernel_,
                 {{conv_.points, tiles_, conv_.outPerGroup, store, false},
                  conv_.depth,
                  {.runsAlongK = true, .run = conv_.depth, .load = load, .isPrepared = true},
                  weights},
                 arithmetic_);
  }

  void transformOutput() {
    const int64_t channels = conv_.outPerGroup;
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr mask) {
      return code.load(products_, places_.numberOf(point) * tiles_ * channels + item, mask);
    };
    std::vector<Stored> outputs;
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr value, Expr mask) {
      outputs.push_back(places_.storeOutput(code, unflatten(firstTile_ + item / channels, conv_.grid),
                                            item % channels, position, value * gain_,
                                            mask && exists(item / channels)));
    };
    TileTransform transform{places_.matrices(&WinogradMatrices::output), tiles_ * channels, load, store};
    if (kernel_.ports.moments() == nullptr) return scheduleTileTransform(kernel_, "output", transform);

    // A tile's outputs are one part of the moments.
    const Expr tilesPerSample = product({conv_.grid.begin() + 1, conv_.grid.end()});
    const MomentGatherer moments(kernel_, tilesPerSample);
    transform.finish = [&](LoopBuilder& code, Expr item, Expr thread, int64_t members, int64_t stride) {
      const Expr tile = firstTile_ + item / channels;
      const PartsOfBlock block(code, members, stride);
      block.put(thread / stride, thread % stride, Part::of(code, kernel_.target, {0, 1, 1}, outputs)[0],
                true);
      block.join(thread, members * stride, [&](Expr, const Part& part) {
        moments.add(code, part, tile / tilesPerSample, tile % tilesPerSample, item % channels,
                    item < transform.items && exists(item / channels));
      });
    };
    scheduleTileTransform(kernel_, "output", transform);
    moments.finish();
  }

 private:
  /// The last chunk may reach past the last tile.
  Expr exists(Expr inChunk) const {
    return kernel_.rounds == 1 ? true : firstTile_ + inChunk < conv_.tiles();
  }

  Kernel& kernel_;
  Arithmetic arithmetic_;
  WinogradTiles places_;
  const WinogradShape& conv_;
  double gain_;  ///< Transformed halves are divided by it, so that they overflow only if the input would.
  Expr tiles_, firstTile_;  ///< Of a chunk.
  Buffer transformed_, products_;
};

class WinogradConv : public WinogradOnEngine {
 public:
  using WinogradOnEngine::WinogradOnEngine;

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WinogradShape conv(node, config);
    const Round round = roundOf(node, conv, config.at("chunk"), target);
    const auto transformSeconds = [&](const Value* tensor, int64_t channels, double workspace, double extra) {
      LaunchCost launch = costOfTileTransform(conv.tiling.points(), round.gemm.m * channels, extra);
      launch.traffic = {storedBytes(tensor, target) / round.count, workspace, round.gemm.traffic.workingSet};
      return secondsOf(launch, target);
    };
    return round.count *
           (transformSeconds(node.inputs[0], conv.depth, round.transformedBytes, prologueInstructions(node)) +
            gemmSeconds(round.gemm, config, target) +
            transformSeconds(node.output(), conv.outPerGroup, round.productBytes, 0));
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val weight = transformedWeight(g, node, DType::F32, node.choice.config.at("tile_n"));
    return withTransformedWeight(node,
                                 preparedPanels(weight, node.choice.config, arithmeticOf(node, target)));
  }

  // A smaller tile's part would be nearly as large as its outputs.
  bool gathersMoments(const Node& node) const override {
    constexpr int64_t kFewestOutputs = 16;
    return elementCount(WinogradShape(node, node.choice.config).tile) >= kFewestOutputs;
  }

  void schedule(Kernel& kernel) const override {
    WinogradStages stages(kernel, arithmeticOf(kernel.node, kernel.target));
    stages.transformInput();
    stages.multiply();
    stages.transformOutput();
  }

 private:
  struct Round {
    double count, transformedBytes, productBytes;
    GemmProblem gemm;
  };

  Arithmetic arithmeticOf(const Node& node, const Target& target) const {
    Arithmetic arithmetic = Arithmetic::of(engine_, node, target);
    arithmetic.losesInfinities = true;
    return arithmetic;
  }

  /// The largest legal chunk whose two workspaces fit in `bytes`.
  static int64_t chunkWithin(int64_t bytes, const WinogradShape& conv) {
    const uint64_t tiles = bytes / (conv.points * (conv.depth + conv.outPerGroup) * sizeof(float));
    return std::max(static_cast<int64_t>(std::bit_floor(tiles)), kLeastChunk);
  }

  bool suits(const WinogradShape& conv, const Target& target) const override {
    constexpr int64_t kLongestLine = 9;  // F(4, 3) at stride 2.
    return hasEvenTile(conv) && std::ranges::max(conv.tiling.points()) <= kLongestLine &&
           canTransformTiles(conv.tiling.points(), target.gpu);
  }

  std::vector<Config> configsFor(const Node& node, const WinogradShape& conv,
                                 const Target& target) const override {
    std::set<int64_t, std::greater<>> chunks = {chunkWithin(kMostScratchBytes, conv)};
    for (const GpuCard& card : target.gpu.cards) {
      const int64_t cached = chunkWithin(lastingCacheBytes(card), conv);
      if (cached < typicalValue(conv.tiles())) chunks.insert(cached);
    }
    std::vector<Config> all;
    for (const int64_t chunk : chunks)
      all.emplace_back(gemmConfigs(roundOf(node, conv, chunk, target).gemm, target).front())["chunk"] = chunk;
    return all;
  }

  std::vector<Config> neighborsFor(const Node& node, const WinogradShape& conv, const Config& config,
                                   const Target& target) const override {
    std::vector<Config> all =
        gemmNeighbors(roundOf(node, conv, config.at("chunk"), target).gemm, config, target);
    for (int64_t chunk = kLeastChunk; chunk <= chunkWithin(kMostScratchBytes, conv); chunk *= 2) {
      if (chunk != config.at("chunk")) all.emplace_back(config)["chunk"] = chunk;
    }
    return all;
  }

  Round roundOf(const Node& node, const WinogradShape& conv, int64_t chunk, const Target& target) const {
    const Arithmetic arithmetic = arithmeticOf(node, target);
    const int64_t tiles = typicalValue(chunkSize(conv.tiles(), chunk)), staged = bytesOf(arithmetic.staged);
    const auto transformed = static_cast<double>(conv.points * tiles * conv.depth * staged);
    const auto products = static_cast<double>(conv.points * tiles * conv.outPerGroup * sizeof(float));
    const auto weights = static_cast<double>(conv.points * conv.depth * conv.outPerGroup * staged);
    return {static_cast<double>(typicalValue(ceilDiv(conv.tiles(), chunk))),
            transformed,
            products,
            {conv.points,
             tiles,
             conv.outPerGroup,
             conv.depth,
             arithmetic,
             {weights, transformed + products, transformed + products},
             conv.depth,
             arithmetic.chunk()}};
  }
};

}  // namespace

std::unique_ptr<Implementation> winogradConv(std::string name, Engine engine) {
  return std::make_unique<WinogradConv>(std::move(name), engine);
}

}  // namespace kiln::gpu
