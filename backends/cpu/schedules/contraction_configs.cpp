// Default configs and cost estimates for the contraction schedule.
#include <cmath>

#include "backends/cpu/schedules/contraction.h"
#include "backends/cpu/schedules/costs.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);

// Instructions counted in the generated code: for a row of sums that leaves the registers, besides a load and
// a store for each vector; and to find where one tap of a row lies.
constexpr double kRowCycles = 4, kTapCycles = 12;
// To read a vector from L2 and write it to scratch, with no multiplying to hide behind.
constexpr double kCopyCycles = 4;
// To find a row's step: a sum across lanes, a root and a division.
constexpr double kRowStepCycles = 20;
// A block of k is long enough that spilling its sums is a few percent of its work, and a panel of it, 32 KB
// to 128 KB, leaves room in L2. A block for all rows may be shorter, down to where tuning found the spills to
// tell.
constexpr int64_t kUsualDepth = 512, kShortestDepth = 320;

struct Sizes {
  int64_t batch, rows, columns, depth;

  Sizes(const Contraction& problem, const DotProduct& dot)
      : batch(typical(product(problem.batch))),
        rows(plannedRows(problem.rows)),
        columns(typical(problem.columns)),
        depth(typical(problem.steps(dot) * elementCount(problem.taps))) {}
};

// The least scratch: one tile's rows of the left operand, and if k is cut, their sums.
Config frugalConfig(TileShape tile, int64_t panels, int64_t depth) {
  constexpr int64_t kDepth = 1024;
  return tile.withKnobs({{"block_tiles", depth > kDepth ? 1 : 64},
                         {"block_panels", panels},
                         {"depth", kDepth},
                         {"rows_outer", 1}});
}

Config defaultConfig(const Contraction& problem, TileShape tile, const CpuSpec& cpu) {
  const Sizes sizes(problem, *tile.dot);
  const int64_t panels = divideUp(sizes.columns, tile.columns());
  if (cpu.isBareMetal()) return frugalConfig(tile, panels, sizes.depth);
  // Weights that fit in L2 stay there, and rows stream past in the order in which they lie in memory.
  const bool rowsOuter = problem.rightIsPacked &&
                         sizes.depth * sizes.columns * tile.dot->rightBytes() <= cpu.l2BytesPerThread() / 2 &&
                         sizes.rows > sizes.columns;
  // Otherwise a block of the left operand stays in L2, beside the sums if k is cut, and the panels stream
  // past. A block that holds all the rows is worth a shorter k: one thread then reads each weight, once.
  const int64_t leftFloats = cpu.l2BytesPerThread() * 3 / 8 / kFloat;
  const int64_t depthForAllRows = leftFloats / sizes.rows / kFloatsPerLine * kFloatsPerLine;
  const int64_t depth = sizes.rows <= tile.rows ? 4096
                        : !rowsOuter && depthForAllRows >= kShortestDepth
                            ? std::min(depthForAllRows, kUsualDepth)
                            : kUsualDepth;
  const int64_t blockRows =
      std::min(leftFloats / std::min(depth, sizes.depth), rowsOuter ? int64_t{96} : int64_t{256});
  const int64_t sumColumns = cpu.l2BytesPerThread() * 3 / 8 / (std::min(blockRows, sizes.rows) * kFloat);
  const int64_t blockPanels =
      sizes.depth > depth || !problem.channels.isConst() ? divideUp(sumColumns, tile.columns()) : panels;
  return tile.withKnobs({{"block_tiles", divideUp(blockRows, tile.rows)},
                         {"block_panels", blockPanels},
                         {"depth", depth},
                         {"rows_outer", rowsOuter ? 1 : 0}});
}

std::vector<const DotProduct*> byteDotsFor(const Node& node, const Contraction& problem) {
  std::vector<const DotProduct*> dots;
  for (const DotProduct& dot : dotProducts()) {
    const bool suits = !dot.takesTiles() || (problem.mayUseTiles && problem.channels.isConst());
    if (isIntegerProduct(node) && !isFloat(dot.sum) && suits) dots.push_back(&dot);
  }
  return dots;
}

}  // namespace

Val Contraction::padded(Val weight, int axis, const DotProduct& dot) const {
  if (!dot.takesTiles()) return weight;
  const Exprs none(weight.rank(), 0);
  return ops::pad(weight, weight.builder().scalar(weight.dtype(), 0), none,
                  withDim(none, axis, steps(dot) * dot.depth - channels));
}

std::string ContractionImplementation::refuseArithmetic(const Node& node, const Target& target) const {
  if (!operand_) return refuseUnlessSingle(node);
  const auto problem = contractionOf(node);
  if (std::string why = refuseRounding(node, problem->channels, *operand_, target); !why.empty()) return why;
  return problem->rounding().refuseUnlessAccurate(target);
}

std::vector<Config> ContractionImplementation::configs(const Node& node, const Target& target) const {
  const auto problem = contractionOf(node);
  // A symbolic number of rows is planned for as many, since one module also serves larger inputs.
  const int64_t rows = problem->rows->range.max;
  std::vector<Config> configs;
  std::vector<const DotProduct*> dots =
      operand_ ? dotsOf(*operand_, problem->channels.value())
               : std::vector{isIntegerProduct(node) ? &byteDot(target.cpu, plannedRows(problem->rows))
                                                    : &floatDot()};
  for (const DotProduct* dot : byteDotsFor(node, *problem)) {
    if (dot->takesTiles() && dot->nativeOn(target.cpu) != nullptr) dots.push_back(dot);
  }
  for (const DotProduct* dot : dots) {
    for (const TileShape tile : TileShape::candidates(target, rows, *dot)) {
      if (problem->rows.isConst() || tile.rows >= std::min<int64_t>(rows, 4))
        configs.push_back(defaultConfig(*problem, tile, target.cpu));
    }
  }
  return configs;
}

double ContractionImplementation::seconds(const Node& node, const Config& config,
                                          const Target& target) const {
  const TileShape tile = TileShape::of(config, target);
  const auto problem = contractionOf(node);
  const Sizes sizes(*problem, *tile.dot);
  const auto panels = static_cast<double>(divideUp(sizes.columns, tile.columns()));
  const auto depth = static_cast<double>(sizes.depth);
  const auto rows = static_cast<double>(sizes.rows);

  const double multiplying = panels * depth * tile.cyclesPerStep(sizes.rows, target.cpu);
  const double blocks = divideUp(sizes.depth, config.at("depth"));
  const double spilling = panels * rows * ((operand_ ? 3.0 : 2.0) * tile.vectors + kRowCycles) * blocks;
  const double copies = problem->leftIsPadded || problem->leftIsBytes || operand_
                            ? std::ceil(panels / config.at("block_panels"))
                            : 0;
  const double perVector =
      operand_ ? (kCopyCycles + roundingCycles(*operand_)) * tile.dot->depth : kCopyCycles;
  const double copying = copies * rows *
                         (perVector * depth / tile.lanes + kTapCycles * elementCount(problem->taps) +
                          (operand_ ? kRowStepCycles * blocks : 0));
  const double weightBytes = panels * tile.columns() * depth * tile.dot->rightBytes();
  const double cycles =
      overlapped(multiplying + spilling + copying, weightBytes / memoryBytesPerCycle(target.cpu));
  return productSeconds(node, sizes.batch * cycles, sizes.batch * panels * std::ceil(rows / tile.rows),
                        target.cpu);
}

double ContractionImplementation::arithmeticShare(const Node& node, const Target& target) const {
  return dotOf(node.choice.config).timeBesideFloats(target.cpu);
}

std::vector<Config> ContractionImplementation::neighbors(const Node& node, const Config& config,
                                                         const Target& target) const {
  std::map<std::string, Ints> knobs = {{"block_tiles", {1, 2, 4, 8, 12, 16, 24, 36, 64}},
                                       {"block_panels", {1, 2, 4, 8, 16, 32, 64, 256}},
                                       {"depth", {16, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096}},
                                       {"rows_outer", {0, 1}}};
  for (const DotProduct* dot : byteDotsFor(node, *contractionOf(node))) knobs["dot"].push_back(dot->knob);
  return variedWithinRegisters(config, knobs, target);
}

std::string ContractionImplementation::variant(const Config& config) const {
  return config.contains("dot") ? "." + std::string(dotOf(config).name) : "";
}

}  // namespace kiln::cpu
