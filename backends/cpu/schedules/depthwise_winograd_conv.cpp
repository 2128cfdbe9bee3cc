// Which depthwise convs take Winograd along one axis, in which boxes, and what they then cost.
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/winograd.h"

namespace kiln::cpu {
namespace {

// A line of taps is unrolled, and its weights stay in registers.
constexpr int64_t kLongestLine = 9;
// For each vector of a slab that the first transform writes, and that the last one reads. Measured on Zen 4.
constexpr double kInputCycles = 8, kOutputCycles = 5;

class DepthwiseWinogradConv : public NestedWinograd {
 public:
  explicit DepthwiseWinogradConv(std::string name) : NestedWinograd(std::move(name), "conv") {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (node.output()->dtype() != DType::F32) return "transformed weights need the precision of f32";
    if (Window::of(node).filter.back() > kLongestLine) return "the filter is too long to unroll";
    return WinogradImplementation::refusal(node, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WinogradShape conv(node, config);
    const WinogradBox box = boxOf(conv, config);
    const auto [boxes, tiles, inputs, outputs] = box.average();
    const double cycles =
        inputs * kInputCycles + outputs * (stencilCycles(conv.depth, target.cpu) + kOutputCycles);
    const double groups = panelGroups(divideUp(conv.groups, kFloatsPerLine), static_cast<int64_t>(boxes),
                                      target.cpu.threads, false)
                              .value();
    const double vectors = divideUp(conv.groups, floatLanes(target));
    return productSeconds(node, kLongStencilScale * boxes * box.slabs() * vectors * cycles, boxes * groups,
                          target.cpu);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    return withTransformedWeight(node, transformedWeight(g, node, DType::F32, kFloatsPerLine));
  }

 private:
  WinogradBox boxOf(const WinogradShape& conv, const Config& config) const override {
    return {conv, config.at("block_tiles") * config.at("width"), false};
  }
  std::unique_ptr<SlabConv> slabConv(Kernel& kernel, const WinogradBox& box) const override {
    return slabStencil(kernel, box);
  }

  std::string refuseGroups(const Node& node) const override {
    const Expr groups = node.integer("groups");
    return groups != 1 && node.inputs[0]->shape()[1] == groups && node.output()->shape()[1] == groups
               ? ""
               : "the conv is not depthwise";
  }

  // Along the last axis, a stencil already uses each load for a whole line of taps.
  bool suits(const WinogradShape& conv, const Target&) const override {
    return std::ranges::count_if(conv.tiling.axes, &WinogradAxis::isTransformed) == 1 &&
           conv.tile.back() == 1;
  }

  // The largest boxes whose slabs leave room in L2 for the tensors to pass.
  std::vector<Config> configsFor(const Node&, const WinogradShape& conv,
                                 const Target& target) const override {
    const int64_t width =
        std::clamp<int64_t>(target.cpu.vectorRegisters - 1 - conv.window.filter.back(), 4, 16);
    std::vector<Config> configs;
    for (const int64_t runs : kRunsInBox) {
      const WinogradBox box(conv, runs * width, false);
      const Expr bytes = product(box.inputExtents(toShape(box.size))) * box.slabs() * kLineBytes;
      if (configs.empty() || bytes.value() <= target.cpu.l2BytesPerThread() * 3 / 4)
        configs.push_back({{"width", width}, {"block_tiles", runs}});
    }
    return configs;
  }

  std::vector<Config> neighborsFor(const Node&, const WinogradShape&, const Config& config,
                                   const Target&) const override {
    return varied(config,
                  {{"width", {4, 6, 8, 12, 16}}, {"block_tiles", {kRunsInBox.begin(), kRunsInBox.end()}}});
  }

  static constexpr std::array<int64_t, 6> kRunsInBox = {4, 8, 16, 32, 64, 128};
};

}  // namespace

std::unique_ptr<Implementation> depthwiseWinogradConv(std::string name) {
  return std::make_unique<DepthwiseWinogradConv>(std::move(name));
}

}  // namespace kiln::cpu
