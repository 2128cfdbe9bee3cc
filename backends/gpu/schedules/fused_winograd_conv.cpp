// Winograd conv in one launch, for few channels, where the three stages would mostly move their workspaces.
//
// A block takes 32 tiles and `columns` output channels, and keeps their sums at every point in registers:
// each warp has a few of the points. In a step, the block multiplies eight transformed channels while it
// transforms the next eight into shared memory. At the end the sums go back through the same memory, to the
// threads that transform them into outputs. For a norm, the block's outputs of one channel are one part of
// the moments.
//
// Where the first axis is not transformed, a block's tiles lie in several planes along it. Each plane of
// inputs is then transformed once, and serves all taps of that axis.
#include <array>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/point_products.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/tile_transform.h"
#include "backends/gpu/schedules/winograd_tiles.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kRows = PointShape::kRows, kDepth = PointShape::kDepth;
/// With more, a thread has under 168 registers, which three points' sums and their operands need.
constexpr int64_t kMostWarps = 12, kMostPointsOfWarp = 3, kRegisters = 168;
constexpr int64_t kFewestColumns = 16;
/// The items, each one tile of one channel, that are transformed into outputs at a time.
constexpr int64_t kItemsInPass = 256;

/// How a conv is cut into blocks. A block's row is one of its planes and one of its spots within that.
struct Blocking {
  const WinogradShape& conv;
  PointShape products;
  int64_t planes = 1, depth, buffers = 2;
  /// The leading axes of `conv.grid` that tell a block's sample, and those that its spots run over.
  Shape samples, spots;

  Blocking(const WinogradShape& conv, Engine engine, int64_t columns, bool bySample, const Target& target)
      : conv(conv),
        products{.arithmetic = {.engine = engine, .losesInfinities = true},
                 .allPoints = conv.points,
                 .points = divideUp(conv.points, kMostWarps),
                 .columns = columns,
                 .taps = 1},
        depth(conv.depth),
        samples(conv.grid.begin(), conv.grid.begin() + (bySample || hasPlanes() ? 1 : 0)),
        spots(conv.grid.begin() + std::ssize(samples) + (hasPlanes() ? 1 : 0), conv.grid.end()) {
    if (hasPlanes()) {
      products.taps = conv.window.filter[0];
      depth = conv.inPerGroup;
      planes = std::ranges::min(std::array<int64_t, 4>{8, 4, 2, 1}, {}, [&](int64_t count) {
        Blocking trial = *this;
        trial.planes = count;
        // A row takes about four times as long to multiply as to transform.
        return typicalValue(product(trial.grid())) * (5 * kRows + (products.taps - 1) * trial.spotsInBlock());
      });
      products.rowsPerTap = spotsInBlock();
    }
    products.warps = divideUp(conv.points, products.points);
    products.steps = divideUp(depth, kDepth);
    if (sharedBytes() > target.gpu.sharedBytes) buffers = 1;
  }

  bool hasPlanes() const {
    constexpr int64_t kMostTaps = 3;  // The weights of all are in registers at once.
    const Window& window = conv.window;
    return conv.tile[0] == 1 && window.strides[0] == 1 && window.dilations[0] == 1 && window.filter[0] > 1 &&
           window.filter[0] <= kMostTaps && conv.depth == window.filter[0] * conv.inPerGroup;
  }
  int64_t spotsInBlock() const { return kRows / planes; }
  int threads() const { return static_cast<int>(products.warps * kWarpSize); }
  int64_t rowsInPass() const { return kItemsInPass / products.columns; }

  /// By sample, planes, spots and panel.
  Shape grid() const {
    return {product(samples), hasPlanes() ? ceilDiv(conv.grid[1], planes) : 1,
            ceilDiv(product(spots), spotsInBlock()), divideUp(conv.outPerGroup, products.columns)};
  }
  /// The floats of one step's inputs, or of one pass's sums.
  int64_t bufferSize() const {
    return conv.points * std::max(products.stagedRows() * kDepth, rowsInPass() * products.pitchOfSums());
  }
  /// With the four floats of each thread's part of the moments.
  int64_t sharedBytes() const {
    return (buffers * bufferSize() + products.stagedWeights() + 4 * kItemsInPass) * int64_t{sizeof(float)};
  }
};

class BlockOfTiles {
 public:
  /// `at` is the block's place in the grid.
  BlockOfTiles(const WinogradTiles& tiles, const Blocking& blocking, LoopBuilder& code, Expr thread,
               const Exprs& at)
      : tiles_(tiles),
        blocking_(blocking),
        shape_(blocking.products),
        code_(code),
        at_(at),
        thread_(thread),
        cells_(code.allocate("cells", DType::F32, Scope::Shared, blocking.buffers * blocking.bufferSize())),
        products_(PointProducts::make(code, thread, shape_, operands())) {}

  void accumulate() {
    const int64_t steps = shape_.steps;
    if (blocking_.buffers == 1 || steps == 1) {
      return code_.loop("step", steps, [&](Expr step) {
        transformInputs(step);
        code_.barrier();
        multiply(step);
        code_.barrier();
      });
    }
    const auto counter = [&](Expr step) { return splitCounter(code_, step, {steps}, {"step"})[0]; };
    // Each scheduler has warps of both kinds, so one's loads and transforms hide behind another's products.
    const Expr transformsFirst = eq(thread_ / (4 * kWarpSize) % 2, 0);
    code_.loop("turn", steps + 1, [&](Expr turn) {
      const auto transformIf = [&](Expr isDue) {
        withoutHoisting(code_, thread_,
                        [&] { code_.when(isDue && turn < steps, [&] { transformInputs(counter(turn)); }); });
      };
      transformIf(transformsFirst);
      withoutHoisting(code_, thread_, [&] { code_.when(turn > 0, [&] { multiply(counter(turn - 1)); }); });
      transformIf(!transformsFirst);
      code_.barrier();
    });
  }

  void storeOutputs(const MomentGatherer* moments) {
    const Expr channel = at_[3] * shape_.columns + thread_ % shape_.columns;
    const Register measured = code_.declare("part", constant(DType::F32, 0), 3);
    const auto partSoFar = [&] {
      const Expr fields = code_.read(measured);
      return Part{extract(fields, 0), extract(fields, 1), extract(fields, 2)};
    };
    const int64_t passes = kRows / blocking_.rowsInPass();
    code_.loop("pass", passes, [&](Expr pass) {
      if (blocking_.buffers == 1) code_.barrier();
      shareSums(pass, 0, passes);
      code_.barrier();
      withoutHoisting(code_, thread_, [&] {
        code_.when(thread_ < kItemsInPass, [&] {
          const std::vector<Stored> outputs = transformOutputs(pass, channel);
          if (moments == nullptr) return;
          const Part part = Part::joined(
              code_, {partSoFar(), Part::of(code_, tiles_.kernel.target, {0, 1, 1}, outputs)[0]});
          code_.assign(measured, pack({part.count, part.mean, part.squares}));
        });
      });
    });
    if (moments == nullptr) return;
    code_.comment("Gather the moments.");
    const PartsOfBlock block(code_, blocking_.rowsInPass(), shape_.columns);
    block.put(thread_ / shape_.columns, thread_ % shape_.columns, partSoFar(), thread_ < kItemsInPass);
    block.join(thread_, blocking_.threads(), [&](Expr, const Part& part) {
      moments->add(code_, part, at_[0], at_[1] * blocking_.grid()[2] + at_[2], channel,
                   channel < tiles_.conv.outPerGroup);
    });
  }

 private:
  /// A row's place in the grid of tiles, and whether the grid has its spot. Rows of inputs go on past the
  /// block's planes.
  std::pair<Exprs, Expr> tileOf(Expr row) const {
    const Expr spot = at_[2] * blocking_.spotsInBlock() + row % blocking_.spotsInBlock();
    Exprs tile = unflatten(at_[0], blocking_.samples);
    if (blocking_.hasPlanes()) tile.push_back(at_[1] * blocking_.planes + row / blocking_.spotsInBlock());
    return {joined(tile, unflatten(spot, blocking_.spots)), spot < product(blocking_.spots)};
  }

  /// The last warp may have fewer points than the others.
  Expr pointOf(int64_t own) const { return thread_ / kWarpSize * shape_.points + own; }
  Expr nearestPoint(int64_t own) const { return min(pointOf(own), tiles_.conv.points - 1); }
  Expr bufferOf(Expr turn) const { return turn % blocking_.buffers * blocking_.bufferSize(); }
  Expr inputCell(Expr step, Expr point, Expr item) const {
    return bufferOf(step) + point * shape_.stagedRows() * kDepth + item;
  }
  Expr sumCell(Expr pass, Expr point, Expr row, Expr column) const {
    return bufferOf(pass) + (point * blocking_.rowsInPass() + row) * shape_.pitchOfSums() + column;
  }

  void transformInputs(Expr step) {
    code_.comment("Transform the inputs.");
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr) {
      const Expr k = step * kDepth + item % kDepth;
      const auto [tile, exists] = tileOf(item / kDepth);
      return tiles_.loadInput(code, tile, k, position, exists && k < blocking_.depth);
    };
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr value, Expr) {
      code.store(cells_, inputCell(step, tiles_.numberOf(point), item), shape_.arithmetic.narrow(value));
    };
    const TileTransform transform{tiles_.matrices(&WinogradMatrices::input), shape_.stagedRows() * kDepth,
                                  load, store};
    code_.loop("trip", ceilDiv(transform.items, blocking_.threads()), [&](Expr trip) {
      const Expr item = trip * blocking_.threads() + thread_;
      code_.when(item < transform.items, [&] {
        transformInRegisters(code_, transform, splitCounter(code_, item, {transform.items}, {"item"})[0]);
      });
    });
  }

  PointProducts::Operands operands() {
    const auto input = [this](Expr step, int64_t point, Expr row, Expr k) {
      return code_.load(cells_, inputCell(step, nearestPoint(point), row * kDepth + k));
    };
    const auto weight = [this](Expr step, int64_t point, Expr tap, Expr k, Expr column) {
      const Expr along = step * kDepth + k;
      Access from = *tiles_.kernel.ports.locate(
          1, {at_[3], nearestPoint(point), tap * blocking_.depth + along, column});
      from.mask = along < blocking_.depth;
      return from;
    };
    return {input, weight};
  }

  void multiply(Expr step) {
    code_.comment("Multiply.");
    products_->addStep(step);
  }

  /// Registers have no index, so each of the `count` passes from `first` on has its own stores.
  void shareSums(Expr pass, int64_t first, int64_t count) {
    if (count > 1) {
      const int64_t half = count / 2;
      code_.when(eq(pass / half % 2, 0), [&] { shareSums(pass, first, half); });
      return code_.when(eq(pass / half % 2, 1), [&] { shareSums(pass, first + half, half); });
    }
    const int64_t firstRow = first * blocking_.rowsInPass();
    products_->forEachSum(firstRow, blocking_.rowsInPass(),
                          [&](int64_t point, Expr row, Expr column, Expr sums) {
                            code_.store(cells_, sumCell(first, pointOf(point), row - firstRow, column), sums,
                                        pointOf(point) < tiles_.conv.points);
                          });
  }

  std::vector<Stored> transformOutputs(Expr pass, Expr channel) {
    code_.comment("Transform the sums into outputs.");
    const Expr row =
        splitCounter(code_, shape_.rowToRead(thread_ / shape_.columns), {blocking_.rowsInPass()}, {"row"})[0];
    const auto [tile, hasSpot] = tileOf(pass * blocking_.rowsInPass() + row);
    const Expr exists = hasSpot && channel < tiles_.conv.outPerGroup &&
                        (!blocking_.hasPlanes() || tile[1] < tiles_.conv.grid[1]);
    const auto load = [&](LoopBuilder& code, Expr, const Exprs& point, Expr) {
      return code.load(cells_, sumCell(pass, tiles_.numberOf(point), row, thread_ % shape_.columns));
    };
    std::vector<Stored> outputs;
    const auto store = [&](LoopBuilder& code, Expr, const Exprs& position, Expr value, Expr) {
      outputs.push_back(tiles_.storeOutput(code, tile, channel, position, value, exists));
    };
    transformInRegisters(code_, {tiles_.matrices(&WinogradMatrices::output), 1, load, store}, 0);
    return outputs;
  }

  const WinogradTiles& tiles_;
  const Blocking& blocking_;
  const PointShape& shape_;
  LoopBuilder& code_;
  Exprs at_;
  Expr thread_;
  Buffer cells_;
  std::unique_ptr<PointProducts> products_;
};

class FusedWinogradConv : public WinogradOnEngine {
 public:
  using WinogradOnEngine::WinogradOnEngine;

  std::string refusal(const Node& node, const Target& target) const override {
    const bool isNarrow = isNarrowFloat(Arithmetic::of(engine_, node, target).staged);
    return isNarrow ? "it takes no 16-bit operands" : WinogradOnEngine::refusal(node, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const WinogradShape conv(node, config);
    const Blocking blocking(conv, engine_, config.at("columns"), false, target);
    const double steps = real(blocking.products.steps), passes = real(kRows / blocking.rowsInPass());
    const double inputs = real(conv.points * blocking.products.stagedRows() * kDepth);
    const double sums = real(conv.points * kRows * blocking.products.columns);
    const double forInput = kTransformInstructions + prologueInstructions(node);
    BlockWork work{.instructions = sums / kWarpSize * kTransformInstructions,
                   .sharedBytes = 2 * sums * sizeof(float),
                   .cacheBytes = sums / real(conv.points) * real(elementCount(conv.tile)) * sizeof(float),
                   .waits = 2 + passes};
    // A warp's load touches four lines, and about half of its inputs are its neighbours' too.
    work.add({.instructions = inputs / kWarpSize * forInput,
              .sharedBytes = 5 * inputs * sizeof(float),
              .cacheBytes = inputs / 2 * sizeof(float),
              .waits = blocking.buffers == 1 ? 2.0 : 0,
              .pipelinedWaits = 1},
             steps);
    work.add(blocking.products.work(), steps * real(blocking.products.warps));
    return secondsOf({typicalValue(product(blocking.grid())),
                      {blocking.threads(), kRegisters, blocking.sharedBytes()},
                      work,
                      trafficOf(node, target)},
                     target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    const Val weight = transformedWeight(g, node, DType::F32, node.choice.config.at("columns"));
    return withTransformedWeight(node, Arithmetic{engine_}.narrow(weight));
  }

  bool gathersMoments(const Node& node) const override {
    // Each sample then has blocks of its own, which a small one would leave mostly empty.
    const WinogradShape conv(node, node.choice.config);
    const auto blocks = [&](bool bySample) {
      return typicalValue(product(Blocking(conv, engine_, kFewestColumns, bySample, {}).grid()));
    };
    return 4 * blocks(true) <= 5 * blocks(false);
  }

  void schedule(Kernel& kernel) const override {
    const WinogradTiles tiles{kernel};
    const bool measures = kernel.ports.moments() != nullptr;
    const Blocking blocking(tiles.conv, engine_, kernel.knob("columns"), measures, kernel.target);
    const Shape grid = blocking.grid();
    std::optional<MomentGatherer> moments;
    if (measures) moments.emplace(kernel, grid[1] * grid[2]);
    kernel.stage(
        "winograd", product(grid), blocking.threads(), [&](LoopBuilder& code, Expr block, Expr thread) {
          BlockOfTiles program(tiles, blocking, code, thread,
                               splitCounter(code, block, grid, {"sample", "planes", "spots", "panel"}));
          program.accumulate();
          program.storeOutputs(moments ? &*moments : nullptr);
        });
    keepResident(kernel, kRegisters);
    if (moments) moments->finish();
  }

 private:
  bool suits(const WinogradShape& conv, const Target& target) const override {
    constexpr int64_t kFewestPoints = 16;
    constexpr int64_t kLongestLine = 6;  // The sums leave too few registers to transform a longer one.
    if (!hasEvenTile(conv) || conv.points < kFewestPoints || conv.points > kMostWarps * kMostPointsOfWarp ||
        std::ranges::max(conv.tiling.points()) > kLongestLine)
      return false;
    const Blocking widest(conv, engine_, kFewestColumns, false, target);
    return widest.threads() >= kItemsInPass && widest.sharedBytes() <= target.gpu.sharedBytes;
  }
  bool knobsSuitAnyTile() const override { return true; }

  std::vector<Config> configsFor(const Node&, const WinogradShape&, const Target&) const override {
    return {{{"columns", kFewestColumns}}, {{"columns", 2 * kFewestColumns}}};
  }
  std::vector<Config> neighborsFor(const Node&, const WinogradShape&, const Config& config,
                                   const Target&) const override {
    Config other = config;
    other["columns"] = config.at("columns") == kFewestColumns ? 2 * kFewestColumns : kFewestColumns;
    return {other};
  }
};

}  // namespace

std::unique_ptr<Implementation> fusedWinogradConv(std::string name, Engine engine) {
  return std::make_unique<FusedWinogradConv>(std::move(name), engine);
}

}  // namespace kiln::gpu
