// Which convs the stencil takes, and what it then costs.
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/stencil.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::cpu {
namespace {

// A line of taps is unrolled.
constexpr int64_t kLongestFilter = 64;
// A run of a transposed conv has a register for each phase.
constexpr int64_t kMostPhases = 8;

// The stencil skips the taps in the padding.
double shareComputed(const Node& node) { return isTransposed(node) ? 1 : shareOfTapsInside(node); }

class DepthwiseConv : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target& target) const override {
    const Shape& weight = node.inputs[1]->shape();
    if (!isStatic(weight)) return "the weight's shape is symbolic";
    if (!node.inputs[0]->shape()[1].isConst()) return "the number of channels is symbolic";
    const int64_t groups = node.integer("groups"), lanes = floatLanes(target);
    const int64_t inputs = node.inputs[0]->shape()[1].value() / groups;
    const int64_t outputs = node.output()->shape()[1].value() / groups;
    const Window window = Window::of(node);
    if (groups == 1 && (inputs * outputs > 1 || isTransposed(node))) return "the conv is not grouped";
    if ((isIntegerProduct(node) || isTransposed(node)) && inputs * outputs > 1)
      return "a group has several channels";
    if (isTransposed(node) && (!window.pads.back().isConst() || window.strides.back() > kMostPhases))
      return "the phases cannot be unrolled";
    // The inputs of a vector's groups are shuffled from one or two registers.
    if (outputs == 0 || (outputs % lanes != 0 && (lanes % outputs != 0 || inputs > 2 * outputs)))
      return "groups do not line up with vectors";
    if (window.filter.back() > kLongestFilter) return "the filter is too long to unroll";
    return refuseUnlessSingle(node);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    // With a stride, neighbours share few inputs, and a long run only spreads its loads over more lines. A
    // long filter reads many inputs beyond a run's outputs, which a longer run shares.
    const Window window = Window::of(node);
    const int64_t longest =
        isTransposed(node) ? 16 : (window.strides.back() > 1 ? 4 : 8) * (window.filter.back() > 3 ? 2 : 1);
    return {{{"width", std::clamp<int64_t>(
                           stencilDot(node, target.cpu).registersOn(target.cpu) - 2 - window.filter.back(), 4,
                           longest)}}};
  }

  double seconds(const Node& node, const Config&, const Target& target) const override {
    const TensorType& output = node.output()->type;
    const double vectors =
        typical(output.size() / output.shape[1] * ceilDiv(output.shape[1], floatLanes(target)));
    const double taps = flopsOf(node) / 2 / typical(output.size()) * shareComputed(node);
    return productSeconds(node, kDepthwiseScale * vectors * stencilCycles(taps, target.cpu),
                          vectors / typical(output.shape.back()), target.cpu);
  }

  double arithmeticShare(const Node& node, const Target& target) const override {
    return shareComputed(node) * stencilDot(node, target.cpu).timeBesideFloats(target.cpu);
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target&) const override {
    return varied(config, {{"width", {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}}});
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    if (isTransposed(node)) return {};
    Val weight = g.wrap(node.inputs[1]);
    const DotProduct& dot = stencilDot(node, target.cpu);
    if (isIntegerProduct(node)) {
      // The taps of a line stand in for the channels, which are what packing puts side by side.
      const int64_t line = Window::of(node).filter.back();
      weight =
          ops::reshape(ops::cast(weight, dot.right), {weight.dim(0), Window::of(node).taps() / line, line});
      weight = ops::transpose(weight, {0, 2, 1});
    }
    return ops::withPreparedWeight("packed_conv", node,
                                   ops::packConvWeight(weight, 1, floatLanes(target), dot.depth));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    if (input == 0) return outputLayout(node).order;
    return isTransposed(node) ? Layout::firstAxisLast(node.inputs[1]->rank()).order : Ints{};
  }
  Layout outputLayout(const Node& node) const override { return Layout::channelsLast(node.output()->rank()); }
  void schedule(Kernel& kernel) const override { scheduleStencil(kernel); }
};

}  // namespace

std::unique_ptr<Implementation> depthwiseConv(std::string name, OpName op) {
  return std::make_unique<DepthwiseConv>(std::move(name), op);
}

}  // namespace kiln::cpu
