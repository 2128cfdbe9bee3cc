// A 1x1 conv with positions in the lanes, for the head of a network. It wastes no lanes on a few classes, and
// it writes each class as a plane of its own, which is the layout that the caller's tensor has.
//
// A task packs a run of positions into panels. The rows of a register tile are output channels, and each tile
// sweeps the whole run, so that the stores form a few long streams.
//
// Where floats are rounded, each lane of a panel has a step of its own: see rounding.h.
//
// Knobs: rows, vectors (the register tile); block_panels (the panels in a run); dot.
#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/panel.h"
#include "backends/cpu/schedules/register_tile.h"
#include "backends/cpu/schedules/rounding.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/ops.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::cpu {
namespace {

// A page of each plane: the prefetchers stop at its end anyway.
constexpr int64_t kLongestRun = 1024;
// The last runs may leave threads idle for a twentieth of the time.
constexpr double kEvenEnough = 1.05;
// Far enough for memory, and near enough that planes which share their cache sets do not evict each other.
constexpr int64_t kPanelsAhead = 2;

// As in the contraction, a position's largest square is bounded by the sum of them.
Rounding roundingOf(const ConvShape& conv, DType operand) { return {operand, conv.inPerGroup, 0.5}; }

class PlanarSchedule {
 public:
  explicit PlanarSchedule(Kernel& kernel)
      : kernel_(kernel),
        ports_(kernel.ports),
        conv_(kernel.node),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        dot_(*tile_.dot),
        rounds_(&dot_ != &floatDot()),
        panels_{product(conv_.window.size), tile_.columns()},
        runs_{panels_.count(), kernel.knob("block_panels")},
        rowTiles_(conv_.outPerGroup, tile_.rows),
        panelSize_(panelDepth(conv_.inPerGroup, tile_.lanes) * tile_.columns()) {}

  void emit() {
    kernel_.stage("planes", conv_.input[0] * runs_.count(), 1, [&](LoopBuilder& code, Expr task, Expr) {
      code_ = &code;
      sample_ = task / runs_.count();
      run_ = code.let("run", task % runs_.count());
      packed_ = code.allocate("panels", dot_.right, Scope::Shared, runs_.size * panelSize_);
      sums_ = code.allocate("sums", DType::F32, Scope::Shared, tile_.rows * tile_.columns());
      if (rounds_) {
        unrounded_ = code.allocate("unrounded", DType::F32, Scope::Shared, panelSize_);
        steps_ = code.allocate("steps", DType::F32, Scope::Shared, runs_.size * tile_.columns());
      }
      code.loop("panel", runs_.length(run_), [&](Expr local) { fillPanel(local); });
      code.loop("row_tile", rowTiles_.count(), [&](Expr rowTile) {
        code.loop("panel", runs_.length(run_), [&](Expr local) { multiply(rowTile, local); });
      });
    });
  }

 private:
  Exprs indexAt(Expr channel, Expr position) const {
    return joined({sample_, channel}, unflatten(position, conv_.window.size));
  }

  void fillPanel(Expr local) {
    const Expr panel = runs_.begin(run_) + local;
    const auto source = [&](Expr k, Expr column) { return indexAt(k, panels_.begin(panel) + column); };
    packPanel(*code_, ports_, {0, conv_.inPerGroup, panels_.length(panel), source},
              rounds_ ? unrounded_ : packed_, rounds_ ? 0 : local * panelSize_, tile_.columns(), tile_.lanes);
    if (rounds_)
      vectorLoop(*code_, "column", tile_.columns(), tile_.lanes,
                 [&](Expr column, Expr) { round(local, column); });
  }

  void round(Expr local, Expr column) {
    LoopBuilder& code = *code_;
    const Rounding rounding = roundingOf(conv_, dot_.right);
    const auto gained = [&](Expr k) {
      return code.load(unrounded_, k * tile_.columns() + column) *
             ports_.load(code, kGainsInput, withDim(Exprs(conv_.input.size(), 0), 1, k));
    };
    const Register total = code.declare("total", constant(DType::F32, 0), tile_.lanes);
    code.loop(
        "k", conv_.inPerGroup,
        [&](Expr k) {
          const Expr x = code.let("x", gained(k));
          code.assign(total, code.read(total) + x * x);
        },
        4);
    const Expr step = code.let("step", rounding.rowStep(code.read(total), code.read(total)));
    const Expr factor = code.let("factor", 1 / step);
    code.store(steps_, local * tile_.columns() + column, step);
    code.loop(
        "k", conv_.inPerGroup / dot_.depth,
        [&](Expr k) {
          Exprs terms, sideBySide;
          for (int term = 0; term < dot_.depth; ++term)
            terms.push_back(code.let("operand", rounding.rounded(gained(k * dot_.depth + term), factor)));
          for (int i = 0; i < tile_.lanes * dot_.depth; ++i)
            sideBySide.push_back(extract(terms[i % dot_.depth], i / dot_.depth));
          code.store(packed_, operandsAt(local, k, column - laneIndex(tile_.lanes)), pack(sideBySide));
        },
        4);
  }

  Expr operandsAt(Expr local, Expr k, Expr firstColumn) const {
    return local * panelSize_ + (k * tile_.columns() + firstColumn) * dot_.depth +
           laneIndex(tile_.lanes * dot_.depth);
  }

  void multiply(Expr rowTile, Expr local) {
    LoopBuilder& code = *code_;
    const Expr row = code.let("row", rowTiles_.begin(rowTile)), panel = runs_.begin(run_) + local;
    code.loop(
        "row", tile_.rows,
        [&](Expr r) {
          for (int column = 0; column < tile_.columns(); column += kFloatsPerLine)
            prefetchMoving(
                code, ports_.accessesAfter(indexAt(row + r, panels_.begin(panel + kPanelsAhead) + column)), r,
                Cache::L1);
        },
        tile_.rows);
    const auto ofWeight = [&](int input, Expr channel, Expr k) {
      return ports_.load(code, input, joined({channel, k}, Exprs(conv_.window.rank(), 0)));
    };
    rowTiles_.forHeight(code, rowTile, [&](int height) {
      RegisterTile product(code, tile_.withRows(height));
      product.accumulate(
          conv_.inPerGroup / dot_.depth,
          [&](int r, Expr k) { return ofWeight(1, row + r, k * dot_.depth + laneIndex(dot_.depth)); },
          [&](int v, Expr k) { return code.load(packed_, operandsAt(local, k, v * tile_.lanes)); });
      if (rounds_) {
        Exprs ofChannels, ofPositions;
        for (int r = 0; r < height; ++r) ofChannels.push_back(ofWeight(kColumnStepsInput, row + r, 0));
        for (int v = 0; v < tile_.vectors; ++v)
          ofPositions.push_back(
              code.load(steps_, local * tile_.columns() + v * tile_.lanes + laneIndex(tile_.lanes)));
        product.scaleBy(ofChannels, ofPositions);
      }
      product.spill(sums_, 0, tile_.columns());
    });
    code.loop("row", rowTiles_.height(rowTile), [&](Expr r) {
      vectorLoop(
          code, "position", panels_.length(panel), tile_.lanes,
          [&](Expr position, Expr mask) {
            ports_.store(code, indexAt(row + r, panels_.begin(panel) + position),
                         code.load(sums_, r * tile_.columns() + position), mask);
          },
          tile_.vectors);
    });
  }

  Kernel& kernel_;
  Ports& ports_;
  const ConvShape conv_;
  const TileShape tile_;
  const DotProduct& dot_;
  const bool rounds_;
  const Chunks panels_, runs_;
  const RowTiles rowTiles_;
  const Expr panelSize_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Expr sample_, run_;
  Buffer packed_, sums_, unrounded_, steps_;
};

class PlanarConv : public Implementation {
 public:
  PlanarConv(std::string name, bool rounds) : Implementation(std::move(name), "conv"), rounds_(rounds) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (!ConvShape::isKnown(node)) return "the weight's shape is symbolic";
    const ConvShape conv(node);
    if (conv.groups != 1 || !conv.window.isPointwiseOn(conv.input)) return "the conv is not pointwise";
    if (!rounds_) return refuseUnlessSingle(node);
    if (std::string why = refuseRounding(node, conv.inPerGroup, DType::I16, target); !why.empty()) return why;
    return roundingOf(conv, DType::I16).refuseUnlessAccurate(target);
  }

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    std::vector<Config> configs;
    for (const TileShape tile :
         TileShape::candidates(target, conv.outPerGroup,
                               rounds_ ? fastestDot(DType::I16, conv.inPerGroup, target.cpu) : floatDot())) {
      const int64_t fitting = target.cpu.l2BytesPerThread() / 4 / (conv.inPerGroup * sizeof(float));
      const int64_t share = static_cast<int64_t>(typical(conv.rows())) / (4 * target.cpu.threads);
      const auto panels = static_cast<int64_t>(typical(ceilDiv(conv.rows(), tile.columns())));
      int64_t run = std::max<int64_t>(1, std::min({kLongestRun, fitting, share}) / tile.columns());
      while (run > 1 && imbalance(divideUp(panels, run), target.cpu) > kEvenEnough) --run;
      configs.push_back(tile.withKnobs({{"block_panels", run}}));
    }
    return configs;
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    // For each vector: a load, its prologue, four shuffles and two stores; and a round trip through `sums`.
    constexpr double kPackingCycles = 8, kStoringCycles = 4;
    // Panels come from L2 and not L1, and the weights are read unpacked.
    constexpr double kSlowerThanDirect = 1.15;
    const ConvShape conv(node);
    const TileShape tile = TileShape::of(config, target);
    const double panels = typical(conv.input[0] * ceilDiv(product(conv.window.size), tile.columns()));
    const double packing = kPackingCycles + (rounds_ ? 2 * roundingCycles(DType::I16) : 0);
    const double storing = kStoringCycles + (rounds_ ? 1 : 0);
    const double cycles = kSlowerThanDirect * conv.inPerGroup / tile.dot->depth *
                              tile.cyclesPerStep(conv.outPerGroup, target.cpu) +
                          tile.vectors * (packing * conv.inPerGroup + storing * conv.outPerGroup);
    const double weights = typical(node.inputs[1]->type.byteSize()) / memoryBytesPerCycle(target.cpu);
    return productSeconds(node, kPlanarScale * panels * cycles + weights,
                          std::ceil(panels / config.at("block_panels")), target.cpu);
  }

  double arithmeticShare(const Node& node, const Target& target) const override {
    return dotOf(node.choice.config).timeBesideFloats(target.cpu);
  }

  std::vector<Config> neighbors(const Node&, const Config& config, const Target& target) const override {
    return variedWithinRegisters(config, {{"block_panels", {1, 2, 4, 8, 16, 32, 64}}}, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    if (!rounds_) return {};
    const auto [even, gains] = evenConvWeight(g, node);
    const auto [operands, steps] = roundingOf(ConvShape(node), DType::I16)
                                       .roundColumns(ops::reshape(even, {even.dim(0), even.dim(1), 1}), 1);
    return withRoundedWeight("packed_conv", node, ops::reshape(operands, even.shape()), gains,
                             ops::reshape(steps, withDim(even.shape(), 1, 1)));
  }

  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Elementwise : Prologue::Views;
  }
  bool roundsOperands(const Node&) const override { return rounds_; }
  bool sharesScales() const override { return rounds_; }
  void schedule(Kernel& kernel) const override { PlanarSchedule(kernel).emit(); }

 private:
  const bool rounds_;
};

}  // namespace

std::unique_ptr<Implementation> planarConv(std::string name, bool rounds) {
  return std::make_unique<PlanarConv>(std::move(name), rounds);
}

}  // namespace kiln::cpu
