// Winograd conv of any rank, in three stages: transform the input, multiply at each point, transform back.
//
//   products[point][tile][out] = transformed[point][tile][tap, channel] x weights[point][tap, channel][out]
//
// The taps are those of the axes that are not transformed. The GEMM's rows are the tiles, of which a volume
// has far more than it has channels. Taking the tiles in chunks bounds the two workspaces.
#include <algorithm>
#include <bit>

#include "backends/gpu/schedules/conv_shape.h"
#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/tile_transform.h"
#include "lib/graph/packed_ops.h"
#include "lib/ir/conversion.h"
#include "lib/kernel/knobs.h"
#include "lib/support/text.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kLeastChunk = 16;
constexpr int64_t kMostScratchBytes = 256 << 20;
constexpr TileKnobs kTile{"winograd"};

struct WinogradShape : ConvShape {
  WinogradTiling tiling;
  Shape grid;  ///< Tiles along the batch and each spatial axis.
  int64_t points, depth;

  WinogradShape(const Node& node, const Ints& tile)
      : ConvShape(node),
        tiling(tile, window.kernel),
        grid(positions),
        points(elementCount(tiling.points())),
        depth(elementCount(tiling.taps()) * inPerGroup) {
    for (size_t axis = 0; axis < tile.size(); ++axis) grid[axis + 1] = ceilDiv(grid[axis + 1], tile[axis]);
  }

  Expr tiles() const { return product(grid); }
};

/// A fixed number of tiles is shared out evenly, so that the last chunk is not nearly empty.
Expr chunkSize(Expr tiles, int64_t most) {
  return tiles.isConst() ? ceilDiv(tiles, ceilDiv(tiles, most)) : min(tiles, most);
}

class WinogradStages {
 public:
  WinogradStages(Kernel& kernel, Arithmetic arithmetic)
      : kernel_(kernel),
        arithmetic_(arithmetic),
        conv_(kernel.node, kTile.of(kernel.node.choice.config)),
        tiles_(chunkSize(conv_.tiles(), kernel.knob("chunk"))),
        firstTile_(kernel.repeat(ceilDiv(conv_.tiles(), kernel.knob("chunk"))) * tiles_),
        transformed_(kernel.workspace("transformed", arithmetic.staged, conv_.points * tiles_ * conv_.depth)),
        products_(kernel.workspace("products", DType::F32, conv_.points * tiles_ * conv_.outPerGroup)) {}

  void transformInput() {
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr mask) {
      const Exprs tile = locateTile(item / conv_.depth, mask);
      const Exprs tap = unflatten(item % conv_.depth / conv_.inPerGroup, toShape(conv_.tiling.taps()));
      Exprs index = {tile[0], item % conv_.inPerGroup};
      for (int axis = 0; axis < conv_.window.rank(); ++axis) {
        index.push_back(conv_.window.source(axis, tile[axis + 1] * conv_.tiling.axes[axis].tile, tap[axis]) +
                        position[axis]);
        mask = mask && index.back() >= 0 && index.back() < conv_.input[axis + 2];
      }
      return kernel_.ports.load(code, 0, index, mask);
    };
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr value, Expr mask) {
      code.store(transformed_, flatPoint(point) * tiles_ * conv_.depth + item,
                 toStorage(value, arithmetic_.staged), mask);
    };
    scheduleTileTransform(kernel_, "input",
                          {matrices(&WinogradMatrices::input), tiles_ * conv_.depth, load, store});
  }

  void multiply() {
    const auto load = [&](LoopBuilder& code, Expr point, Expr tile, Expr k, Expr lane, Expr mask) {
      return fromStorage(code.load(transformed_, (point * tiles_ + tile) * conv_.depth + k + lane, mask),
                         arithmetic_.staged);
    };
    const auto store = [&](LoopBuilder& code, Expr point, Expr tile, Expr channel, Expr value, Expr mask) {
      code.store(products_, (point * tiles_ + tile) * conv_.outPerGroup + channel, value, mask);
    };
    const GemmOperand weights = panelsOfWeights(
        kernel_, arithmetic_,
        [](Expr point, Expr panel, Expr k, Expr column) { return Exprs{panel, point, k, column}; });
    scheduleGemm(
        kernel_,
        {conv_.points, tiles_, conv_.outPerGroup, conv_.depth, {true, conv_.depth, load}, weights, store},
        arithmetic_);
  }

  void transformOutput() {
    const int64_t channels = conv_.outPerGroup;
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr mask) {
      return code.load(products_, flatPoint(point) * tiles_ * channels + item, mask);
    };
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr value, Expr mask) {
      const Exprs tile = locateTile(item / channels, mask);
      Exprs index = {tile[0], item % channels};
      for (int axis = 0; axis < conv_.window.rank(); ++axis) {
        index.push_back(tile[axis + 1] * conv_.tiling.axes[axis].tile + position[axis]);
        if (conv_.window.size[axis] % conv_.tiling.axes[axis].tile != 0)
          mask = mask && index.back() < conv_.window.size[axis];
      }
      kernel_.ports.store(code, index, value, mask);
    };
    scheduleTileTransform(kernel_, "output",
                          {matrices(&WinogradMatrices::output), tiles_ * channels, load, store});
  }

 private:
  /// The last chunk may reach past the last tile.
  Exprs locateTile(Expr inChunk, Expr& mask) const {
    if (kernel_.rounds != 1) mask = mask && firstTile_ + inChunk < conv_.tiles();
    return unflatten(firstTile_ + inChunk, conv_.grid);
  }

  Expr flatPoint(const Exprs& point) const { return flatten(point, toShape(conv_.tiling.points())); }

  std::vector<Matrix> matrices(Matrix WinogradMatrices::* which) const {
    std::vector<Matrix> all;
    for (const WinogradAxis& axis : conv_.tiling.axes) {
      all.push_back(axis.isTransformed() ? winogradMatrices(axis.tile, axis.kernel).*which : Matrix{{1}});
    }
    return all;
  }

  Kernel& kernel_;
  Arithmetic arithmetic_;
  WinogradShape conv_;
  Expr tiles_, firstTile_;  ///< Of a chunk.
  Buffer transformed_, products_;
};

class WinogradConv : public Implementation {
 public:
  WinogradConv(std::string name, Engine engine) : Implementation(std::move(name), "conv"), engine_(engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (node.output()->dtype() != DType::F32) return "it takes only f32";
    if (node.integer("groups") != 1) return "it takes no groups";
    if (!ConvShape::isKnown(node)) return "the number of channels is not fixed";
    if (std::string reason = Arithmetic::refusal(engine_, node, target); !reason.empty()) return reason;
    return legalTiles(node, target).empty()
               ? "no axis has a small kernel with stride and dilation 1, or no tile is accurate enough"
               : "";
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    std::vector<Config> all;
    for (const Ints& tile : legalTiles(node, target)) {
      all.push_back(kTile.with(gemmConfigs(problemOf({node, tile}, target), target).front(), tile));
      all.back()["chunk"] = usualChunk({node, tile});
    }
    return all;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WinogradShape conv(node, kTile.of(config));
    const auto bytesOfTensor = [](const Value* tensor) {
      return static_cast<double>(typicalValue(tensor->type.byteSize()));
    };
    return streamSeconds(bytesOfTensor(node.inputs[0]) + transformedBytes(conv, target), target) +
           gemmSeconds(problemOf(conv, target), config, target) +
           streamSeconds(productBytes(conv) + bytesOfTensor(node.output()), target);
  }

  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const override {
    std::vector<Config> all = gemmNeighbors(problemOf({node, kTile.of(config)}, target), config, target);
    for (int64_t chunk = kLeastChunk; chunk <= usualChunk({node, kTile.of(config)}); chunk *= 2) {
      if (chunk != config.at("chunk")) all.emplace_back(config)["chunk"] = chunk;
    }
    return all;
  }
  std::string variant(const Config& config) const override { return ".f" + join(kTile.of(config), "x"); }

  double weightGrowth(const Node& node, const Config& config) const override {
    const WinogradShape conv(node, kTile.of(config));
    return static_cast<double>(conv.points * conv.depth) /
           static_cast<double>(conv.window.taps() * conv.inPerGroup);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Config& config = node.choice.config;
    const Val weight =
        ops::winogradWeightTransform(g.wrap(node.inputs[1]), kTile.of(config), config.at("tile_n"));
    return ops::withPreparedWeight("winograd_conv", node, arithmeticOf(target).narrow(weight),
                                   {{"tile", kTile.of(config)}});
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? std::optional(channelsLast(node).order) : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }

  void schedule(Kernel& kernel) const override {
    WinogradStages stages(kernel, arithmeticOf(kernel.target));
    stages.transformInput();
    stages.multiply();
    stages.transformOutput();
  }

 private:
  Arithmetic arithmeticOf(const Target& target) const { return Arithmetic::of(engine_, DType::F32, target); }

  static int64_t usualChunk(const WinogradShape& conv) {
    const uint64_t tiles =
        kMostScratchBytes / (conv.points * (conv.depth + conv.outPerGroup) * sizeof(float));
    return std::max(static_cast<int64_t>(std::bit_floor(tiles)), kLeastChunk);
  }

  bool isAccurate(const WinogradShape& conv, const Target& target) const {
    constexpr double kMostFp32Error = 5e-6, kMostRoundoffs = 10;
    if (engine_ == Engine::Fma)
      return conv.tiling.error(conv.depth, arithmeticOf(target).unitRoundoff()) <= kMostFp32Error;
    // Sums are F32, so only the rounding of the operands counts, and that does not grow with the depth.
    return conv.tiling.error(0, 1) <= kMostRoundoffs;
  }

  std::vector<Ints> legalTiles(const Node& node, const Target& target) const {
    std::vector<Ints> tiles = winogradTiles(Window::of(node));
    std::erase_if(tiles, [&](const Ints& tile) {
      if (std::ranges::any_of(tile, [](int64_t size) { return size > 1 && size % 2 == 1; })) return true;
      const WinogradShape conv(node, tile);
      return !canTransformTiles(conv.tiling.points(), target.gpu) || !isAccurate(conv, target);
    });
    return tiles;
  }

  double transformedBytes(const WinogradShape& conv, const Target& target) const {
    return static_cast<double>(typicalValue(conv.tiles() * (conv.points * conv.depth))) *
           bytesOf(arithmeticOf(target).staged);
  }
  static double productBytes(const WinogradShape& conv) {
    return static_cast<double>(typicalValue(conv.tiles() * (conv.points * conv.outPerGroup))) * sizeof(float);
  }

  GemmProblem problemOf(const WinogradShape& conv, const Target& target) const {
    const Arithmetic arithmetic = arithmeticOf(target);
    const auto weightBytes =
        static_cast<double>(conv.points * conv.depth * conv.outPerGroup * bytesOf(arithmetic.staged));
    return {conv.points,      typicalValue(conv.tiles()),
            conv.outPerGroup, conv.depth,
            arithmetic,       transformedBytes(conv, target) + weightBytes + productBytes(conv),
            conv.depth,       arithmetic.chunk()};
  }

  const Engine engine_;
};

}  // namespace

std::unique_ptr<Implementation> winogradConv(std::string name, Engine engine) {
  return std::make_unique<WinogradConv>(std::move(name), engine);
}

}  // namespace kiln::gpu
