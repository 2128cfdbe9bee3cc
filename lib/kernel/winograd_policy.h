// What Winograd means on every target: which tiles are legal and accurate enough, what their knobs are
// called, how much the weights grow, and where the tuner may go from one tile.
#pragma once

#include "lib/graph/winograd_tiling.h"
#include "lib/kernel/conv_shape.h"
#include "lib/kernel/implementation.h"

namespace kiln {

/// A conv under one tiling: at each of `points`, a product of [tiles, depth] by [depth, output channels].
struct WinogradShape : ConvShape {
  Ints tile;
  WinogradTiling tiling;
  Shape grid;  ///< Tiles along the batch and each spatial axis.
  int64_t points, depth;

  WinogradShape(ConvShape conv, Ints tile);
  /// From the knobs "tile0", "tile1"...: the outputs of a tile along each spatial axis.
  WinogradShape(const Node& node, const Config& config);

  Expr tiles() const { return product(grid); }
};

class WinogradImplementation : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target& target) const override;
  std::vector<Config> configs(const Node& node, const Target& target) const final;
  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const final;
  std::string variant(const Config& config) const final;
  double weightGrowth(const Node& node, const Config& config) const final;
  double errorGrowth(const Node& node, const Config& config) const final;
  double arithmeticShare(const Node& node, const Target& target) const override;
  Hazard hazard() const final { return Hazard::Outliers; }

  std::optional<Ints> inputOrder(const Node& node, int input) const override;
  Layout outputLayout(const Node& node) const final { return channelsLast(node); }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }

 protected:
  /// Whether the transformed operands have the few bits of a tensor core's, which then decide the error.
  virtual bool usesTensorCores() const { return false; }
  virtual std::string refuseGroups(const Node& node) const {
    return node.integer("groups") == 1 ? "" : "the conv is grouped";
  }
  /// Whether the schedule can work with this tile.
  virtual bool suits(const WinogradShape&, const Target&) const { return true; }
  /// The knobs besides the tile.
  virtual std::vector<Config> configsFor(const Node& node, const WinogradShape& conv,
                                         const Target& target) const = 0;
  /// Those of `neighbors` that keep the tile.
  virtual std::vector<Config> neighborsFor(const Node& node, const WinogradShape& conv, const Config& config,
                                           const Target& target) const = 0;
  /// Whether knobs that are legal with one tile are so with every other.
  virtual bool knobsSuitAnyTile() const { return false; }

  /// For `alter`: the node's weight as `dtype`, transformed and cut into panels.
  static Val transformedWeight(GraphBuilder& g, const Node& node, DType dtype, int64_t panel);
  static Val withTransformedWeight(const Node& node, Val weight);

 private:
  std::vector<WinogradShape> legalShapes(const Node& node, const Target& target,
                                         size_t most = SIZE_MAX) const;
};

}  // namespace kiln
