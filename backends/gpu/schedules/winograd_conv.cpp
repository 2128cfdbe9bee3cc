// Winograd conv of any rank, in three stages: transform the input, multiply at each point, transform back.
//
//   products[point][tile][out] = transformed[point][tile][tap, channel] x weights[point][tap, channel][out]
//
// The taps are those of the axes that are not transformed. The GEMM's rows are the tiles, of which a volume
// has far more than it has channels. Taking the tiles in chunks bounds the two workspaces.
#include <algorithm>
#include <bit>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/tile_transform.h"
#include "lib/ir/conversion.h"
#include "lib/kernel/winograd_policy.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kLeastChunk = 16;
constexpr int64_t kMostScratchBytes = 256 << 20;

/// A fixed number of tiles is shared out evenly, so that the last chunk is not nearly empty.
Expr chunkSize(Expr tiles, int64_t most) {
  return tiles.isConst() ? ceilDiv(tiles, ceilDiv(tiles, most)) : min(tiles, most);
}

class WinogradStages {
 public:
  WinogradStages(Kernel& kernel, Arithmetic arithmetic)
      : kernel_(kernel),
        arithmetic_(arithmetic),
        conv_(kernel.node, kernel.node.choice.config),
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
      all.push_back(axis.isTransformed() ? axis.matrices(DType::F32).*which : Matrix{{1}});
    }
    return all;
  }

  Kernel& kernel_;
  Arithmetic arithmetic_;
  WinogradShape conv_;
  Expr tiles_, firstTile_;  ///< Of a chunk.
  Buffer transformed_, products_;
};

class WinogradConv : public WinogradImplementation {
 public:
  WinogradConv(std::string name, Engine engine)
      : WinogradImplementation(std::move(name), "conv"), engine_(engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (node.output()->dtype() != DType::F32) return "it takes only f32";
    if (std::string reason = Arithmetic::refusal(engine_, node, target); !reason.empty()) return reason;
    return WinogradImplementation::refusal(node, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WinogradShape conv(node, config);
    const auto bytesOfTensor = [](const Value* tensor) {
      return static_cast<double>(typicalValue(tensor->type.byteSize()));
    };
    return streamSeconds(bytesOfTensor(node.inputs[0]) + transformedBytes(conv, target), target) +
           gemmSeconds(problemOf(conv, target), config, target) +
           streamSeconds(productBytes(conv) + bytesOfTensor(node.output()), target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val weight = transformedWeight(g, node, DType::F32, node.choice.config.at("tile_n"));
    return withTransformedWeight(node, arithmeticOf(target).narrow(weight));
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

  bool roundsOperands() const override { return engine_ != Engine::Fma; }

  bool suits(const WinogradShape& conv, const Target& target) const override {
    return std::ranges::none_of(conv.tile, [](int64_t size) { return size > 1 && size % 2 == 1; }) &&
           std::ranges::all_of(conv.tiling.points(),
                               [](int64_t points) { return points <= kMostWinogradPoints + 1; }) &&
           canTransformTiles(conv.tiling.points(), target.gpu);
  }

  std::vector<Config> configsFor(const Node&, const WinogradShape& conv,
                                 const Target& target) const override {
    Config config = gemmConfigs(problemOf(conv, target), target).front();
    config["chunk"] = usualChunk(conv);
    return {config};
  }

  std::vector<Config> neighborsFor(const WinogradShape& conv, const Config& config,
                                   const Target& target) const override {
    std::vector<Config> all = gemmNeighbors(problemOf(conv, target), config, target);
    for (int64_t chunk = kLeastChunk; chunk <= usualChunk(conv); chunk *= 2) {
      if (chunk != config.at("chunk")) all.emplace_back(config)["chunk"] = chunk;
    }
    return all;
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
