#include "lib/kernel/winograd_policy.h"

#include <algorithm>

#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/sum_error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

// Half of what one layer is allowed in f32, since the estimate is of a typical input.
constexpr double kMostError = 5e-6;
// The number of tiles grows as the power of this, and no network has more.
constexpr int kMostAxes = 4;

std::string tileKnob(size_t axis) { return "tile" + std::to_string(axis); }

Ints tileOf(const Config& config) {
  Ints tile;
  while (config.contains(tileKnob(tile.size()))) tile.push_back(config.at(tileKnob(tile.size())));
  return tile;
}

Config withTile(Config config, const Ints& tile) {
  for (size_t axis = 0; axis < tile.size(); ++axis) config[tileKnob(axis)] = tile[axis];
  return config;
}

// Those with at least one axis transformed.
std::vector<Ints> tilesOf(const Window& window) {
  std::vector<Ints> tiles = {{}};
  for (int axis = 0; axis < window.rank(); ++axis) {
    std::vector<Ints> longer;
    for (const Ints& tile : tiles) {
      WinogradAxis along{1, window.filter[axis], window.strides[axis]};
      for (; along.exists() && (along.tile == 1 || window.dilations[axis] == 1); ++along.tile)
        longer.emplace_back(tile).push_back(along.tile);
    }
    tiles = longer;
  }
  tiles.erase(tiles.begin());
  return tiles;
}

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
  return largest * UINT8_MAX;
}

// The transforms count as 24 more terms.
double errorInFloats(const WinogradShape& conv) {
  return errorOfFloatSum(static_cast<double>(conv.depth) + 24) * conv.tiling.errorGrowth();
}

}  // namespace

WinogradShape::WinogradShape(ConvShape conv, Ints tile)
    : ConvShape(std::move(conv)),
      tile(std::move(tile)),
      tiling(this->tile, window),
      grid(positions),
      points(elementCount(tiling.points())),
      depth(elementCount(tiling.taps()) * inPerGroup) {
  for (int axis = 0; axis < window.rank(); ++axis) grid[axis + 1] = ceilDiv(grid[axis + 1], this->tile[axis]);
}

WinogradShape::WinogradShape(const Node& node, const Config& config)
    : WinogradShape(ConvShape(node), tileOf(config)) {}

std::vector<WinogradShape> WinogradImplementation::legalShapes(const Node& node, const Target& target,
                                                               size_t most) const {
  const int64_t largest = isIntegerProduct(node) ? largestSum(*node.inputs[1]->constant()) : 0;
  std::vector<WinogradShape> shapes;
  const ConvShape plain(node);
  for (Ints& tile : tilesOf(plain.window)) {
    if (shapes.size() == most) break;
    WinogradShape conv(plain, std::move(tile));
    // Sums are always f32, so where operands are rounded, the depth of the sum hardly counts.
    const bool accurate = isIntegerProduct(node) ? conv.tiling.isExactOnBytes(largest)
                          : usesTensorCores()
                              ? isFairShare(kErrorOfHalves * conv.tiling.errorGrowth(), Precision::Fp16)
                              : errorInFloats(conv) <= kMostError;
    if (accurate && suits(conv, target)) shapes.push_back(std::move(conv));
  }
  return shapes;
}

std::string WinogradImplementation::refusal(const Node& node, const Target& target) const {
  if (const std::string why = refuseGroups(node); !why.empty()) return why;
  if (node.marks.isExact) return "its result feeds an op that is not continuous";
  if (!ConvShape::isKnown(node)) return "the weight's shape is symbolic";
  if (isIntegerProduct(node) && node.inputs[1]->constant() == nullptr)
    return "only a constant weight bounds the sums";
  if (Window::of(node).rank() > kMostAxes) return "the conv has more than four spatial axes";
  if (tilesOf(Window::of(node)).empty())
    return "no axis has stride 1 or 2, dilation 1 and a small filter that is longer than its stride";
  return legalShapes(node, target, 1).empty() ? "no tile is accurate enough" : "";
}

std::vector<Config> WinogradImplementation::configs(const Node& node, const Target& target) const {
  std::vector<Config> all;
  for (const WinogradShape& conv : legalShapes(node, target)) {
    for (Config& config : configsFor(node, conv, target))
      all.push_back(withTile(std::move(config), conv.tile));
  }
  return all;
}

std::vector<Config> WinogradImplementation::neighbors(const Node& node, const Config& config,
                                                      const Target& target) const {
  const WinogradShape current(node, config);
  std::vector<Config> all = neighborsFor(node, current, config, target);
  for (const WinogradShape& conv : legalShapes(node, target)) {
    int changes = 0;
    for (size_t axis = 0; axis < conv.tile.size(); ++axis)
      changes += conv.tile[axis] != current.tile[axis] ? 1 : 0;
    if (changes == 1)
      all.push_back(
          withTile(knobsSuitAnyTile() ? config : configsFor(node, conv, target).front(), conv.tile));
  }
  return all;
}

std::string WinogradImplementation::variant(const Config& config) const {
  return ".f" + join(tileOf(config), "x");
}

double WinogradImplementation::weightGrowth(const Node& node, const Config& config) const {
  const WinogradTiling tiling(tileOf(config), Window::of(node));
  const double widening = isIntegerProduct(node) ? 2 : 1;  // Transformed bytes have 16 bits.
  return widening * static_cast<double>(elementCount(tiling.points()) * elementCount(tiling.taps())) /
         static_cast<double>(Window::of(node).taps());
}

double WinogradImplementation::errorGrowth(const Node& node, const Config& config) const {
  const WinogradShape conv(node, config);
  const auto terms = static_cast<double>(conv.inPerGroup * conv.window.taps());
  return isIntegerProduct(node) ? 1 : errorInFloats(conv) / errorOfFloatSum(terms);
}

double WinogradImplementation::arithmeticShare(const Node& node, const Target&) const {
  const WinogradShape conv(node, node.choice.config);
  return typical(conv.tiles() * conv.points * conv.depth) /
         typical(conv.rows() * conv.window.taps() * conv.inPerGroup);
}

std::optional<Ints> WinogradImplementation::inputOrder(const Node& node, int input) const {
  return input == 0 ? channelsLast(node).order : Ints{};
}

Val WinogradImplementation::transformedWeight(GraphBuilder& g, const Node& node, DType dtype, int64_t panel) {
  return ops::winogradWeightTransform(ops::cast(g.wrap(node.inputs[1]), dtype), tileOf(node.choice.config),
                                      Window::of(node).strides, panel);
}

Val WinogradImplementation::withTransformedWeight(const Node& node, Val weight) {
  return ops::withPreparedWeight("winograd_conv", node, weight, {{"tile", tileOf(node.choice.config)}});
}

}  // namespace kiln
