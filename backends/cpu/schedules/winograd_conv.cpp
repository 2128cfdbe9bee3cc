// Which box and register tile a Winograd conv should use on a CPU, and what it then costs.
#include <cmath>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/winograd.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"

namespace kiln::cpu {
namespace {

// Operands lie a fixed distance apart, so only the vector registers limit a tile's rows.
constexpr int kMostRows = 16;

// The unrolled transforms are long, and start cold. This keeps a tiny conv, which has nothing to gain, exact.
constexpr double kStartingCycles = 3000;
// Two more launches, and the waits between them.
constexpr double kStagingCycles = 20000;

struct Blocking {
  TileShape tile;
  int64_t blockTiles;
  bool staged, rounds;
};

/// One box of average size. Amounts are in vectors.
struct BoxWork : WinogradBox::Average {
  double slabs, panels, steps;
  double inputSlabs, outputSlabs, operands, sums, weights;
  double transformed;  ///< The operands before they are rounded, if they are.

  BoxWork(const WinogradBox& box, TileShape tile, const CpuSpec& cpu)
      : Average(box.average()), slabs(box.slabs()), panels(divideUp(box.conv.outPerGroup, tile.columns())) {
    const WinogradShape& conv = box.conv;
    const double inputVectors =
        divideUp(conv.inPerGroup * bytesOf(box.inputType(*tile.dot)), cpu.vectorBytes);
    inputSlabs = slabs * inputPlaces * inputVectors;
    outputSlabs = slabs * outputPlaces * panels * tile.vectors;
    transformed = tiles * conv.points * inputVectors * elementCount(conv.tiling.taps());
    operands = box.rounds ? transformed / 2 : transformed;
    sums = tiles * conv.points * panels * tile.vectors;
    steps = panels * conv.points * divideUp(conv.depth, tile.dot->depth);
    weights = steps * tile.columns() * tile.dot->rightBytes() / cpu.vectorBytes;
  }

  /// What is live while one slab is multiplied. With one panel, the sums take the place of the operands.
  double liveInSlab() const {
    return (panels == 1 ? std::max(operands, sums) : operands + sums / panels) / slabs;
  }
  double live() const { return std::max(inputSlabs, outputSlabs) + liveInSlab(); }
};

// Cycles for each vector that a transform makes or takes. Its arithmetic, part of which grows with the
// terms of its matrices, is counted from the generated code. L2's share follows from rates measured on
// Skylake: 2.5 cycles to read a line and 4.5 to write one, of which about half hides behind the arithmetic.
struct StepCycles {
  double arithmetic, perTerm, perLine;

  double of(double terms, const CpuSpec& cpu) const {
    return arithmetic + perTerm * terms + perLine * cpu.vectorBytes / kLineBytes;
  }
};
constexpr StepCycles kOuterInput{1.5, 0.27, 3}, kInnerInput{0.5, 0.27, 3}, kInnerOutput{0.5, 0.23, 2},
    kOuterOutput{1.3, 0.23, 2};
// Each panel reads the operands again. The weights are fetched ahead, and cost nothing here.
constexpr StepCycles kRereading{0, 0, 2.5};
// To clear a register tile, and to enter and leave its loop.
constexpr double kRegisterTileCycles = 12;
// To find a tile's step across the lanes, and to scale a vector of sums. From the instructions generated.
constexpr double kTileStepCycles = 20, kScalingCycles = 0.75;
// Of the time that the transforms' data takes to come from beyond L2, prefetching leaves this much. From
// sweeps over the box's size: 0.4 on Skylake, and 1 on Zen 4.
constexpr double kUnhiddenShare = 0.7;
// Threads read the same weights at about the same time, so most of them find those in L3. Fitted on Zen 4.
constexpr double kLaterReaderShare = 0.4;

// What is lost from a cache goes from nothing when it is half full to all when it is full.
double spilled(double bytes, double room) { return std::clamp(bytes / room * 2 - 1, 0.0, 1.0); }

/// The cycles of a conv under one blocking, by where they are spent. Amounts and caches count in vectors.
class Estimate {
 public:
  Estimate(const WinogradShape& conv, const Blocking& blocking, const CpuSpec& cpu)
      : cpu_(cpu),
        tile_(blocking.tile),
        staged_(blocking.staged),
        box_(conv, blocking.blockTiles * tile_.rows, blocking.rounds),
        work_(box_, tile_, cpu) {}

  double seconds(const Node& node) const {
    const auto tasks = static_cast<int64_t>(staged_ ? work_.boxes * work_.slabs : work_.boxes);
    // With too few tasks, each is repeated for a group of the panels, and so are its input's transforms.
    const double groups =
        panelGroups(static_cast<int64_t>(work_.panels), tasks, cpu_.threads, staged_).value();
    const double working = overlapped(work_.boxes * multiplying(), streaming()) +
                           work_.boxes * (transforming(groups) + stalling());
    // Boxes differ by a tile along each axis, and a run ends with the largest.
    const double unevenness =
        1 + (elementCount(box_.size) / work_.tiles - 1) / std::ceil(tasks * groups / cpu_.threads);
    return productSeconds(node, kWinogradScale * working * unevenness, tasks * groups, cpu_) +
           (kStartingCycles + (staged_ ? kStagingCycles : 0)) / kCyclesPerSecond;
  }

 private:
  // A step that applies one of the matrices of each of `axes`. Its terms are their entries that are not zero.
  double perVector(const StepCycles& step, const Ints& axes, Matrix WinogradMatrices::* which) const {
    double terms = 0;
    for (const int64_t axis : axes) {
      const WinogradMatrices& matrices = box_.along(axis).matrices(DType::F32);
      for (const std::vector<double>& row : matrices.*which)
        terms += static_cast<double>(std::ssize(row) - std::ranges::count(row, 0)) / matrices.points();
    }
    return step.of(terms, cpu_);
  }

  // Of one box, with its data in L2.
  double transforming(double groups) const {
    constexpr auto kInput = &WinogradMatrices::input, kOutput = &WinogradMatrices::output;
    const double inner = work_.transformed * groups * perVector(kInnerInput, box_.inner, kInput) +
                         work_.sums * perVector(kInnerOutput, box_.inner, kOutput);
    const double outer =
        work_.inputSlabs * (staged_ ? 1 : groups) * perVector(kOuterInput, {box_.outer}, kInput) +
        work_.outputSlabs * perVector(kOuterOutput, {box_.outer}, kOutput);
    const double perGroup =
        work_.transformed * roundingCycles(tile_.dot->left) + work_.tiles * work_.slabs * kTileStepCycles;
    const double rounding = box_.rounds ? groups * perGroup + work_.sums * kScalingCycles : 0;
    return outer + (box_.isFlat() ? 0 : inner) + rounding;
  }
  double multiplying() const {
    return work_.steps * tile_.cyclesPerStep(std::lround(work_.tiles), cpu_) +
           box_.conv.points * work_.panels * std::ceil(work_.tiles / tile_.rows) * kRegisterTileCycles +
           work_.operands * work_.panels * kRereading.of(0, cpu_);
  }

  // What the transforms of one box wait for data from beyond L2.
  double stalling() const {
    // A staged slab passes from core to core, which is as slow as going out and coming back. All are live at
    // once.
    const double allSlabs = work_.boxes * (work_.inputSlabs + work_.outputSlabs);
    const double slabMiss = staged_ ? 2 * (fromL3() + spilled(allSlabs, l3() * cpu_.threads) * fromMemory())
                                    : spilled(work_.live() + work_.weights / 2, l2()) * fromFar();
    return kUnhiddenShare * (innerMiss() * (work_.operands + work_.sums) +
                             slabMiss * (1.5 * work_.inputSlabs + work_.outputSlabs));
  }

  // What the weights and operands of all boxes take to arrive, which multiplying hides if it is longer.
  double streaming() const {
    // Each thread's first box waits for its weights to come from memory.
    const double coldBoxes = staged_ ? 1 : std::min<double>(work_.boxes, cpu_.threads);
    const double warm = (work_.boxes - coldBoxes) * spilled(work_.live() + work_.weights, l2()) * fromFar();
    return work_.weights * ((1 + (coldBoxes - 1) * kLaterReaderShare) * fromMemory() + warm) +
           work_.boxes * innerMiss() * work_.operands * work_.panels;
  }

  double l2() const { return static_cast<double>(cpu_.l2BytesPerThread()) / cpu_.vectorBytes; }
  double l3() const { return static_cast<double>(cpu_.l3Bytes) / cpu_.threads / cpu_.vectorBytes; }

  // The cycles to fetch one vector: from memory, from L3, and from wherever a box's data is once it has left
  // L2.
  double fromMemory() const { return cpu_.vectorBytes / memoryBytesPerCycle(cpu_); }
  double fromL3() const { return cpu_.vectorBytes / cpu_.l3BytesPerCycle; }
  double fromFar() const { return fromL3() + spilled(work_.live() + work_.weights / 2, l3()) * fromMemory(); }
  // The same on average for a slab's operands and sums, which share L2 with one panel of its weights.
  double innerMiss() const {
    return spilled(work_.liveInSlab() + work_.weights / work_.slabs / work_.panels / 2, l2()) * fromL3();
  }

  const CpuSpec& cpu_;
  const TileShape tile_;
  const bool staged_;
  const WinogradBox box_;
  const BoxWork work_;
};

class WinogradConv : public NestedWinograd {
 public:
  /// `operand` is what floats are rounded to, if they are.
  WinogradConv(std::string name, OpName op, std::optional<DType> operand = {})
      : NestedWinograd(std::move(name), op), operand_(operand) {}

  std::string refusal(const Node& node, const Target& target) const override {
    const Expr channels = node.inputs[1]->shape()[1];
    if (operand_) {
      if (std::string why = refuseRounding(node, channels, *operand_, target); !why.empty()) return why;
      if (fastestDot(*operand_, channels.value(), target.cpu).left != *operand_)
        return "the input channels do not pair up";
    } else if (isIntegerProduct(node)) {
      if (channels % 2 != 0) return "the input channels do not pair up";
    } else if (node.output()->dtype() != DType::F32) {
      return "transformed weights need the precision of f32";
    }
    return WinogradImplementation::refusal(node, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const Blocking blocking{TileShape::of(config, target), config.at("block_tiles"), isStaged(config),
                            operand_.has_value()};
    return Estimate({node, config}, blocking, target.cpu).seconds(node);
  }

  double addedRoundingError(const Node& node, const Config& config) const override {
    if (!operand_) return 0;
    const WinogradShape conv(node, config);
    return WinogradBox(conv, 1, true).rounding(*operand_).error() *
           std::sqrt(std::max(std::pow(conv.tiling.errorGrowth(), 2) - 1, 0.0));
  }

  double arithmeticShare(const Node& node, const Target& target) const override {
    return WinogradImplementation::arithmeticShare(node, target) *
           dotOf(node.choice.config).timeBesideFloats(target.cpu);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const TileShape shape = TileShape::of(node.choice.config, target);
    if (operand_) return withRoundedPoints(g, node, shape);
    const Val weight = transformedWeight(g, node, shape.dot->right, shape.columns());
    return withTransformedWeight(
        node, shape.dot->depth > 1 ? ops::interleaveRows(weight, shape.dot->depth) : weight);
  }

  bool roundsOperands(const Node&) const override { return operand_.has_value(); }

 private:
  WinogradBox boxOf(const WinogradShape& conv, const Config& config) const override {
    return {conv, config.at("block_tiles") * config.at("rows"), operand_.has_value()};
  }
  std::unique_ptr<SlabConv> slabConv(Kernel& kernel, const WinogradBox& box) const override {
    return slabProduct(kernel, box, TileShape::of(kernel.node.choice.config, kernel.target));
  }

  bool suits(const WinogradShape& conv, const Target& target) const override {
    return !operand_ || WinogradBox(conv, 1, true)
                            .rounding(*operand_)
                            .refuseUnlessAccurate(target, conv.tiling.errorGrowth())
                            .empty();
  }

  static Val withRoundedPoints(GraphBuilder& g, const Node& node, TileShape shape) {
    const WinogradShape conv(node, node.choice.config);
    const WinogradBox box(conv, 1, true);
    const auto [even, gains] = evenConvWeight(g, node);
    const auto [operands, steps] =
        box.rounding(shape.dot->right)
            .roundColumns(ops::winogradWeightTransform(even, conv.tile, conv.window.strides, shape.columns()),
                          shape.dot->depth);
    // The columns' steps give back what each point of the input was divided by.
    std::vector<double> pointGains(conv.points);
    for (int64_t point = 0; point < conv.points; ++point)
      pointGains[point] = box.inputGain(unflatten(point, joined({1}, toShape(conv.tiling.points()))));
    const Val restored = ops::binary(
        Op::Mul, steps, g.constant(Tensor::ofDoubles(DType::F32, {conv.points, 1, 1}, pointGains)));
    return withRoundedWeight("winograd_conv", node, operands, gains, restored, {{"tile", conv.tile}});
  }

  // A 3-D conv has some two hundred tiles, so each offers only its best blocking, staged and not.
  std::vector<Config> configsFor(const Node& node, const WinogradShape& conv,
                                 const Target& target) const override {
    const DotProduct& dot = operand_                 ? fastestDot(*operand_, conv.inPerGroup, target.cpu)
                            : isIntegerProduct(node) ? halfwordDot(target.cpu)
                                                     : floatDot();
    std::vector<Config> configs;
    for (const bool staged : {false, true}) {
      std::vector<std::pair<double, Blocking>> all;
      for (const TileShape shape : TileShape::candidates(target, INT32_MAX, dot, kMostRows)) {
        if (shape.rows < 4) continue;
        for (const int64_t blockTiles : {1, 2, 3, 4, 6, 9, 16}) {
          const Blocking blocking{shape, blockTiles, staged, operand_.has_value()};
          all.emplace_back(Estimate(conv, blocking, target.cpu).seconds(node), blocking);
        }
      }
      const Blocking best = std::ranges::min(all, {}, &std::pair<double, Blocking>::first).second;
      configs.push_back(best.tile.withKnobs({{"block_tiles", best.blockTiles}, {"staged", staged ? 1 : 0}}));
    }
    return configs;
  }

  std::vector<Config> neighborsFor(const Node&, const WinogradShape&, const Config& config,
                                   const Target& target) const override {
    return variedWithinRegisters(
        config, {{"block_tiles", {1, 2, 3, 4, 5, 6, 9, 12, 16, 32}}, {"staged", {0, 1}}}, target, kMostRows);
  }

  const std::optional<DType> operand_;
};

}  // namespace

std::unique_ptr<Implementation> winogradConv(std::string name, OpName op, std::optional<DType> operand) {
  return std::make_unique<WinogradConv>(std::move(name), op, operand);
}

}  // namespace kiln::cpu
