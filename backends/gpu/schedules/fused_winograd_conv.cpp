// Winograd conv in one launch, for few channels, where the three stages would mostly move their workspaces.
//
// A block takes 16 tiles and `columns` output channels, and keeps their sums at every point in registers:
// eight threads have one point. For 16 values of k at a time, it transforms the inputs into shared memory,
// and each thread multiplies its point's by weights that it reads straight from the cache. At the end the
// sums go back through the same memory, 16 channels at a time, to the threads that transform them into
// outputs. For a norm, the block's outputs of one channel are one part of the moments.
#include <cmath>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/tile_transform.h"
#include "backends/gpu/schedules/winograd_tiles.h"
#include "lib/kernel/knobs.h"
#include "lib/target/gpu_rates.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kTiles = 16;
/// Of k, or of output channels, in shared memory at a time.
constexpr int64_t kSlice = 16;
constexpr int kLanes = 4;
constexpr int64_t kThreadsAcross = kSlice / kLanes, kThreadsDown = 2,
                  kThreadsPerPoint = kThreadsAcross * kThreadsDown;
constexpr int64_t kTilesPerThread = kTiles / kThreadsDown;

/// The blocks by sample, tiles and panel. Unless `bySample`, all tiles count as those of one sample.
Shape gridOf(const WinogradShape& conv, int64_t columns, bool bySample) {
  const Expr tiles = product({conv.grid.begin() + (bySample ? 1 : 0), conv.grid.end()});
  return {bySample ? conv.grid[0] : 1, ceilDiv(tiles, kTiles), divideUp(conv.outPerGroup, columns)};
}

class BlockOfTiles {
 public:
  /// `at` is the block's place in the grid, which goes by sample if there are `moments`.
  BlockOfTiles(const WinogradTiles& tiles, const MomentGatherer* moments, LoopBuilder& code, Expr thread,
               const Exprs& at)
      : tiles_(tiles),
        conv_(tiles.conv),
        moments_(moments),
        code_(code),
        at_(at),
        thread_(thread),
        point_(thread / kThreadsPerPoint),
        tilesPerSample_(product({conv_.grid.begin() + (moments != nullptr ? 1 : 0), conv_.grid.end()})),
        panel_(at[2]),
        columns_(tiles.kernel.knob("columns")),
        cells_(code.allocate("cells", DType::F32, Scope::Shared, conv_.points * kTiles * kSlice)),
        sums_(columns_ / kSlice) {
    for (std::vector<Register>& slice : sums_) {
      for (int64_t i = 0; i < kTilesPerThread; ++i)
        slice.push_back(code.declare("sum", constant(DType::F32, 0), kLanes));
    }
  }

  void run() {
    code_.loop("step", divideUp(conv_.depth, kSlice), [&](Expr step) {
      transformInputs(step * kSlice);
      code_.barrier();
      multiply(step * kSlice);
      code_.barrier();
    });
    for (int64_t slice = 0; slice < std::ssize(sums_); ++slice) {
      if (slice > 0) code_.barrier();
      for (int64_t i = 0; i < kTilesPerThread; ++i)
        code_.store(cells_, ownCell(i, ownColumns()), code_.read(sums_[slice][i]));
      code_.barrier();
      transformOutputs(panel_ * columns_ + slice * kSlice);
      if (moments_ != nullptr) joinParts(panel_ * columns_ + slice * kSlice);
    }
  }

 private:
  /// An item is one tile's place in a slice.
  Expr cellOf(const Exprs& point, Expr item) const { return tiles_.numberOf(point) * kTiles * kSlice + item; }
  Expr tileOf(Expr item) const { return at_[0] * tilesPerSample_ + at_[1] * kTiles + item / kSlice; }
  Expr hasTile(Expr item) const { return at_[1] * kTiles + item / kSlice < tilesPerSample_; }
  /// An item's part of the moments takes the place of its first three sums.
  static Expr cellOfField(int64_t field, Expr item) { return field * kTiles * kSlice + item; }
  /// The two threads of a point take the tiles in turn, so that they read different banks.
  Expr ownCell(int64_t i, Expr place) const {
    return (point_ * kTiles + i * kThreadsDown + thread_ / kThreadsAcross % kThreadsDown) * kSlice + place;
  }
  Expr ownColumns() const { return thread_ % kThreadsAcross * kLanes + laneIndex(kLanes); }

  void transformItems(const TileTransform& transform, const std::function<void(Expr item)>& after = {}) {
    const int64_t threads = conv_.points * kThreadsPerPoint;
    code_.loop("trip", ceilDiv(transform.items, threads), [&](Expr trip) {
      const Expr item = trip * threads + thread_;
      code_.when(item < transform.items, [&] {
        const Expr bounded = splitCounter(code_, item, {transform.items}, {"item"})[0];
        transformInRegisters(code_, transform, bounded);
        if (after) after(bounded);
      });
    });
  }

  void transformInputs(Expr firstK) {
    code_.comment("Transform the inputs.");
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr) {
      const Expr k = firstK + item % kSlice;
      return tiles_.loadInput(code, tileOf(item), k, position, hasTile(item) && k < conv_.depth);
    };
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr value, Expr) {
      code.store(cells_, cellOf(point, item), value);
    };
    transformItems({tiles_.matrices(&WinogradMatrices::input), kTiles * kSlice, load, store});
  }

  void multiply(Expr firstK) {
    code_.comment("Multiply.");
    code_.loop(
        "quad", kSlice / kLanes,
        [&](Expr quad) {
          Exprs inputs;
          for (int64_t i = 0; i < kTilesPerThread; ++i)
            inputs.push_back(code_.load(cells_, ownCell(i, quad * kLanes + laneIndex(kLanes))));
          for (int lane = 0; lane < kLanes; ++lane) {
            const Expr k = firstK + quad * kLanes + lane;
            for (int64_t slice = 0; slice < std::ssize(sums_); ++slice) {
              const Expr weights = tiles_.kernel.ports.load(
                  code_, 1, {panel_, point_, k, slice * kSlice + ownColumns()}, k < conv_.depth);
              for (int64_t i = 0; i < kTilesPerThread; ++i)
                code_.assign(sums_[slice][i],
                             fma(extract(inputs[i], lane), weights, code_.read(sums_[slice][i])));
            }
          }
        },
        2);
  }

  void transformOutputs(Expr firstChannel) {
    code_.comment("Transform the sums into outputs.");
    const auto load = [&](LoopBuilder& code, Expr item, const Exprs& point, Expr) {
      return code.load(cells_, cellOf(point, item));
    };
    std::vector<Stored> outputs;
    const auto store = [&](LoopBuilder& code, Expr item, const Exprs& position, Expr value, Expr) {
      const Expr channel = firstChannel + item % kSlice;
      outputs.push_back(tiles_.storeOutput(code, tileOf(item), channel, position, value,
                                           hasTile(item) && channel < conv_.outPerGroup));
    };
    transformItems({tiles_.matrices(&WinogradMatrices::output), kTiles * kSlice, load, store},
                   [&](Expr item) {
                     if (moments_ == nullptr) return;
                     const Part part = Part::of(code_, tiles_.kernel.target, {0, 1, 1}, outputs);
                     int64_t field = 0;
                     for (const Expr value : {part.count, part.mean, part.squares})
                       code_.store(cells_, cellOfField(field++, item), value);
                   });
  }

  void joinParts(Expr firstChannel) {
    code_.comment("Gather the moments.");
    code_.barrier();
    code_.when(thread_ < kSlice, [&] {
      std::vector<Part> parts;
      for (int64_t tile = 0; tile < kTiles; ++tile) {
        const auto field = [&](int64_t i) {
          return code_.load(cells_, cellOfField(i, tile * kSlice + thread_));
        };
        parts.push_back({field(0), field(1), field(2)});
      }
      const Expr channel = firstChannel + thread_;
      moments_->add(code_, Part::joined(code_, parts), at_[0], at_[1], channel, channel < conv_.outPerGroup);
    });
  }

  const WinogradTiles& tiles_;
  const WinogradShape& conv_;
  const MomentGatherer* moments_;
  LoopBuilder& code_;
  Exprs at_;
  Expr thread_, point_, tilesPerSample_, panel_;
  int64_t columns_;
  Buffer cells_;
  std::vector<std::vector<Register>> sums_;  ///< By slice of channels, and by tile.
};

class FusedWinogradConv : public WinogradImplementation {
 public:
  explicit FusedWinogradConv(std::string name) : WinogradImplementation(std::move(name), "conv") {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (std::string reason = Arithmetic::refusal(Engine::Fma, node, target); !reason.empty()) return reason;
    return WinogradImplementation::refusal(node, target);
  }

  double seconds(const Node& node, const Config& config, const Target& target) const override {
    // A thread's instructions for each point of an item: its address, its load and store, and the transform.
    constexpr double kInstructionsPerPoint = 10;
    const WinogradShape conv(node, config);
    const int64_t columns = config.at("columns"),
                  blocks = typicalValue(product(gridOf(conv, columns, false)));
    const int64_t steps = divideUp(conv.depth, kSlice), transforms = steps + columns / kSlice;
    const auto cells = static_cast<double>(conv.points * kTiles * kSlice);
    // Four FMAs of four lanes need about one load.
    const double multiplying = cells * static_cast<double>(steps * columns) * (1 + 1.0 / 16);
    const double transforming = cells * static_cast<double>(transforms) * kInstructionsPerPoint;
    const double weightBytes = cells / kTiles * static_cast<double>(steps * columns) * sizeof(float);
    return meanOverCards(target, [&](const GpuCard& card) {
      // A multiprocessor may hold only one block, so nothing hides the wait at the start of each phase.
      const double clocks = std::max(multiplying / card.fmasPerClock, weightBytes / kCacheBytesPerClock) +
                            transforming / card.fmasPerClock +
                            static_cast<double>(transforms + steps) * kLoadLatencyClocks;
      const double busy =
          static_cast<double>(divideUp(blocks, card.multiprocessors)) * clocks / card.clocksPerSecond;
      return std::hypot(kLaunchSeconds + busy, streamSeconds(trafficOf(node, target), card));
    });
  }

  Val alter(GraphBuilder& g, const Node& node, const Target&) const override {
    return withTransformedWeight(node,
                                 transformedWeight(g, node, DType::F32, node.choice.config.at("columns")));
  }

  bool gathersMoments(const Node& node) const override {
    // Each sample then has blocks of its own, which a small one would leave mostly empty.
    const WinogradShape conv(node, node.choice.config);
    const auto blocks = [&](bool bySample) { return typicalValue(product(gridOf(conv, kSlice, bySample))); };
    return 4 * blocks(true) <= 5 * blocks(false);
  }

  void schedule(Kernel& kernel) const override {
    const WinogradTiles tiles{kernel};
    const Shape grid = gridOf(tiles.conv, kernel.knob("columns"), kernel.ports.moments() != nullptr);
    std::optional<MomentGatherer> moments;
    if (kernel.ports.moments() != nullptr) moments.emplace(kernel, grid[1]);
    kernel.stage("winograd", product(grid), static_cast<int>(tiles.conv.points * kThreadsPerPoint),
                 [&](LoopBuilder& code, Expr block, Expr thread) {
                   const Exprs at = splitCounter(code, block, grid, {"sample", "tiles", "panel"});
                   BlockOfTiles(tiles, moments ? &*moments : nullptr, code, thread, at).run();
                 });
    if (moments) moments->finish();
  }

 private:
  bool suits(const WinogradShape& conv, const Target&) const override {
    // Fewer leave too few threads. With more, a tile in transformation and the sums outgrow the registers.
    constexpr int64_t kFewestPoints = 16, kMostPoints = 36;
    return hasEvenTile(conv) && conv.points >= kFewestPoints && conv.points <= kMostPoints;
  }
  bool knobsSuitAnyTile() const override { return true; }

  std::vector<Config> configsFor(const Node&, const WinogradShape&, const Target&) const override {
    return {{{"columns", kSlice}}, {{"columns", 2 * kSlice}}};
  }
  std::vector<Config> neighborsFor(const Node&, const WinogradShape&, const Config& config,
                                   const Target&) const override {
    Config other = config;
    other["columns"] = config.at("columns") == kSlice ? 2 * kSlice : kSlice;
    return {other};
  }
};

}  // namespace

std::unique_ptr<Implementation> fusedWinogradConv(std::string name) {
  return std::make_unique<FusedWinogradConv>(std::move(name));
}

}  // namespace kiln::gpu
