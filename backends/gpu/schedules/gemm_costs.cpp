#include "backends/gpu/schedules/gemm_costs.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <set>

#include "backends/gpu/schedules/fragments.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kMostThreads = 256;  // With more, each has under 255 registers.

struct Knob {
  const char* name;
  int64_t GemmTiling::* field;
  Ints values;
};

std::vector<Knob> knobsOf(Arithmetic arithmetic) {
  const Ints tiles(kTileSizes.begin(), kTileSizes.end());
  const bool isWarp = arithmetic.usesTensorCores();
  const int64_t chunk = arithmetic.chunk();
  Ints depths = {4 * chunk, 8 * chunk};
  if (!arithmetic.isSplit()) depths.insert(depths.begin(), 2 * chunk);
  if (isWarp) depths.insert(depths.end(), {16 * chunk, 32 * chunk});
  return {{"tile_m", &GemmTiling::tileM, tiles},
          {"tile_n", &GemmTiling::tileN, {tiles.begin(), tiles.end() - 1}},
          {"tile_k", &GemmTiling::tileK, depths},
          {"part_m", &GemmTiling::partM, isWarp ? Ints{16, 32, 64} : Ints{1, 2, 4, 8}},
          {"part_n", &GemmTiling::partN, isWarp ? Ints{16, 32, 64} : Ints{4, 8}},
          {"stages", &GemmTiling::stages, {2, 3, 4}},
          {"warps_k", &GemmTiling::warpsK, {1, 2, 4}},
          {"split_k", &GemmTiling::splitK, {1, 2, 3, 4, 6, 8, 12, 16, 24, 32}}};
}

/// A problem under one tiling. Counts of instructions are rounded from the machine code for sm_90.
class TiledProblem {
 public:
  TiledProblem(const GemmProblem& problem, const GemmTiling& tiling, const Target& target)
      : problem_(problem),
        t_(tiling),
        target_(target),
        halo_(problem.halos.empty() ? nullptr : &problem.halos.at(tiling.tileM)),
        threads_(tiling.threads()),
        elementBytes_(bytesOf(tiling.arithmetic.staged)) {}

  bool isLegal() const {
    constexpr int64_t kMostPieces = 32;  // More only make code too long to compile.
    // Only a step of several taps has enough products for a warp in a thin share of its slice.
    const bool sharesDepth =
        halo_ == nullptr ? t_.warpsK == 1
                         : t_.warpsAlongK() == t_.warpsK && t_.tileK >= 2 * t_.arithmetic.chunk() * t_.warpsK;
    return sharesDepth && t_.partM <= t_.tileM && t_.partN <= t_.tileN && threads_ >= kWarpSize &&
           threads_ <= std::min<int64_t>(kMostThreads, target_.gpu.maxThreadsPerBlock) &&
           sharedBytes(1) <= target_.gpu.sharedBytes &&
           divideUp(piecesOfA(), problem_.stepsPerSlice) + piecesOfB() <= kMostPieces;
  }

  bool fitsInRegisters() const { return registers() <= kMostRegisters; }

  bool isSafeDefault() const {
    // An OpenCL device is unknown, and many have few registers for each thread and for each group.
    constexpr int64_t kPortableThreads = 64, kPortableSums = 32;
    return fitsInRegisters() && (target_.device == Device::Cuda ||
                                 (threads_ <= kPortableThreads && t_.sumsPerThread() <= kPortableSums));
  }

  /// Only all multiprocessors together reach the memory's bandwidth, which the estimate takes for granted.
  bool starvesMemory() const {
    return 4 * blocks() < 3 * target_.gpu.multiprocessors &&
           problem_.traffic.bytes + problem_.traffic.sharedWithNeighbors + partBytes() > kManyBytes;
  }

  int64_t blocks() const {
    const int64_t down = halo_ != nullptr ? halo_->patches : divideUp(problem_.m, t_.tileM);
    return problem_.batch * t_.splitK * down * divideUp(problem_.n, t_.tileN);
  }

  // A further block on the multiprocessor hides the wait for a halo better than a second halo does.
  int64_t halos() const {
    if (halo_ == nullptr || slices() == 1 || problem_.stepsPerSlice < t_.stages ||
        sharedBytes(2) > target_.gpu.sharedBytes)
      return 1;
    constexpr int64_t kEnoughWarps = 12;
    const auto warpsWith = [&](int64_t count) {
      const GpuCard& card = target_.gpu.cards.back();
      const int64_t resident =
          BlockSize{threads_, registersOf(t_) + kRegistersToStage, sharedBytes(count)}.residentOn(card);
      return std::min(std::min(resident, divideUp(blocks(), card.multiprocessors)) * threads_ / kWarpSize,
                      kEnoughWarps);
    };
    return warpsWith(2) == warpsWith(1) && warpsWith(1) < kEnoughWarps ? 2 : 1;
  }

  LaunchCost cost() const {
    const double steps = real(slices() * problem_.stepsPerSlice), warps = real(threads_) / kWarpSize;
    BlockWork work = epilogue();
    work.add(multiplying(), steps * warps);
    work.add(stagingA(), real(slices()));
    work.add(staging(problem_.tapsPerStep * t_.tileN, piecesOfB(), kCopyInstructions), steps);
    work.instructions += steps * warps * kStepInstructions;
    work.pipelinedWaits =
        steps / real(std::max<int64_t>(isACopied() || halo_ != nullptr ? t_.stages - 1 : 1, 1));
    work.waits += 1 + steps * kWaitsAtBarrier;
    if (halo_ != nullptr)
      work.waits += real((halos() > 1 ? 1 : slices()) * (isACopied() ? 1 : divideUp(piecesOfA(), 5)));
    Traffic traffic = problem_.traffic;
    traffic.sharedWithNeighbors += partBytes();
    traffic.workingSet += partBytes();
    return {blocks(), {threads_, registers(), sharedBytes(halos())}, work, traffic};
  }

  double seconds() const {
    const double merging = t_.splitK > 1 ? streamSeconds({0, partBytes(), partBytes()}, target_) : 0;
    return secondsOf(cost(), target_) + merging;
  }

 private:
  static constexpr double kCopyInstructions = 4, kStepInstructions = 20, kWaitsAtBarrier = 0.15;

  int64_t slices() const { return divideUp(divideUp(problem_.k, t_.tileK), t_.splitK); }
  /// The rows of one slice of A in shared memory.
  int64_t stagedRows() const { return halo_ != nullptr ? halo_->cells : t_.tileM; }

  int64_t sharedBytes(int64_t halos) const {
    // With the parts of the moments, which may yet join the kernel.
    const int64_t parts = t_.arithmetic.usesTensorCores() ? t_.tileM / t_.partM * t_.tileN * 16 : 0;
    if (halo_ == nullptr) return t_.sharedBytes() + parts;
    return parts + t_.handedSums() * bytesOf(t_.arithmetic.sum()) +
           (halos * stagedRows() * t_.pitchA() + t_.stages * problem_.tapsPerStep * t_.tileK * t_.pitchB()) *
               elementBytes_;
  }

  /// Of the partial sums that a split leaves.
  double partBytes() const {
    const int64_t rows = halo_ != nullptr ? halo_->patches * t_.tileM : problem_.m;
    return t_.splitK == 1 ? 0
                          : real(t_.splitK * problem_.batch) * real(rows) * real(problem_.n) * sizeof(float);
  }

  /// The accesses with which each thread stages so many lines.
  int64_t pieces(int64_t lines, int64_t run) const {
    return divideUp(lines * t_.tileK / std::gcd(run, t_.arithmetic.chunk()), threads_);
  }
  int64_t piecesOfA() const { return pieces(stagedRows(), problem_.runA); }
  int64_t piecesOfB() const { return pieces(problem_.tapsPerStep * t_.tileN, problem_.runB); }
  bool isACopied() const {
    return target_.gpu.hasAsyncCopies() && problem_.prologueInstructions == 0 &&
           problem_.runA % t_.arithmetic.chunk() == 0 && (halo_ == nullptr || !t_.arithmetic.isTf32());
  }

  /// Each piece has an address and a mask, and unless it is copied, its 16 bytes. A prologue, such as two
  /// norms and their sum, takes up to twice as many.
  int64_t registers() const {
    const int64_t forA = isACopied()                          ? 4
                         : problem_.prologueInstructions == 0 ? 8
                         : halo_ != nullptr                   ? 12
                                                              : 16;
    const int64_t forB = target_.gpu.hasAsyncCopies() ? 1 : 5;
    return registersOf(t_) + (halo_ != nullptr ? 2 : piecesOfA()) * forA + piecesOfB() * forB;
  }

  /// One step of one warp.
  BlockWork multiplying() const {
    const double taps = real(problem_.tapsPerStep), depth = real(t_.tileK) / real(t_.warpsAlongK());
    if (!t_.arithmetic.usesTensorCores()) {
      // A load of four floats takes two clocks if the threads share it, and up to four if they do not.
      const double fmas = depth * real(t_.partM * t_.partN), across = real(t_.tileN / t_.partN);
      const double loadsA = depth * real(t_.partM) / 4, loadsB = depth * real(t_.partN) / 4;
      return {.instructions = fmas + loadsA + loadsB,
              .fmas = t_.arithmetic.isInteger() ? 2 * fmas : fmas,
              .sharedBytes = 128 * (2 * loadsA + std::clamp(across / 8, 2.0, 4.0) * loadsB)};
    }
    const double steps = depth / real(2 * t_.arithmetic.chunk());
    const double down = real(t_.partM / kFragmentRows), across = real(t_.partN / kFragmentColumns);
    const double run = problem_.sharesRows ? std::min(down, real(halo_->depth)) : 1;
    const double lefts = steps * down / run * (run + taps - 1), rights = steps * taps * across;
    const double products = steps * taps * down * across, words = 4 * steps * taps * down + 2 * rights;
    BlockWork work{.instructions = lefts + rights * (elementBytes_ == 2 ? 0.5 : 1),
                   .matrixProducts = products,
                   .sharedBytes = 512 * lefts + 256 * rights};
    if (t_.arithmetic.isSplit()) {
      // Most of a split's instructions run on the integer units, at half the rate.
      work.matrixProducts *= 3;
      work.instructions += words * (t_.arithmetic.losesInfinities ? 4 : 8) + 2 * products;
    } else if (t_.arithmetic.isTf32() && halo_ == nullptr) {
      work.instructions += 8 * lefts;
    }
    work.instructions += work.matrixProducts;
    return work;
  }

  BlockWork staging(int64_t lines, int64_t pieces, double instructionsEach) const {
    const double bytes = real(lines * t_.tileK * elementBytes_);
    const double accesses = real(pieces * threads_) / kWarpSize;
    return {.instructions = accesses * instructionsEach,
            .sharedBytes = std::max(bytes, 128 * accesses),  // A narrow access takes a whole clock too.
            .cacheBytes = bytes};
  }

  BlockWork stagingA() const {
    const double elements = real(std::gcd(problem_.runA, t_.arithmetic.chunk()));
    const double finding = halo_ != nullptr || problem_.gathersA ? 12 : 0;
    const double computing = isACopied() ? 0 : elements * std::max(problem_.prologueInstructions, 1.0);
    BlockWork work = staging(stagedRows(), piecesOfA(), kCopyInstructions + finding + computing);
    if (!isACopied()) work.sharedBytes *= 2;
    return work;
  }

  BlockWork epilogue() const {
    constexpr double kInstructionsForSum = 6, kInstructionsToStart = 80;
    const double sums = real(t_.tileM * t_.tileN), bytes = sums * real(t_.splitK > 1 ? 4 : elementBytes_);
    return {.instructions = (sums * real(t_.warpsAlongK()) * kInstructionsForSum +
                             real(threads_) * kInstructionsToStart) /
                            kWarpSize,
            .sharedBytes = bytes,
            .cacheBytes = bytes,
            .waits = 1};
  }

  const GemmProblem& problem_;
  const GemmTiling& t_;
  const Target& target_;
  const Halo* halo_;
  int64_t threads_, elementBytes_;
};

/// Where a tile has grown past what a block's threads cover, its parts grow with it.
void keepThreadsWithinLimit(GemmTiling& t, const Knob& changed) {
  const auto partOfChanged = changed.field == &GemmTiling::tileM   ? &GemmTiling::partM
                             : changed.field == &GemmTiling::tileN ? &GemmTiling::partN
                                                                   : nullptr;
  for (const Knob& knob : knobsOf(t.arithmetic)) {
    while (knob.field == partOfChanged && t.threads() > kMostThreads && t.*knob.field < knob.values.back())
      t.*knob.field *= 2;
  }
}

/// Every tiling without a split that a block's threads can cover, and that is not mostly past the problem.
std::vector<GemmTiling> unsplitTilings(const GemmProblem& problem, const Target& target) {
  const std::vector<Knob> knobs = knobsOf(problem.arithmetic);
  const auto fitting = [](Ints sizes, int64_t extent, int64_t least) {
    std::erase_if(sizes, [&](int64_t size) { return size > least && size >= 2 * extent; });
    return sizes;
  };
  // Warps share a slice only where there are so few outputs that tiles of a usual size leave the card idle.
  // A patch is larger, to make up for its halo.
  const int64_t usualTile = (problem.halos.empty() ? 64 : 128) * 64;
  const bool hasFewOutputs = problem.batch * problem.m * problem.n < target.gpu.multiprocessors * usualTile;
  const int64_t chunk = problem.arithmetic.chunk();
  std::vector<GemmTiling> all;
  GemmTiling t(problem.arithmetic);
  for (const int64_t m : fitting(knobs[0].values, problem.m, 32)) {
    for (const int64_t n : fitting(knobs[1].values, problem.n, 16)) {
      for (const int64_t k : fitting(knobs[2].values, problem.k, 4 * chunk)) {
        for (const int64_t partM : knobs[3].values) {
          for (const int64_t partN : knobs[4].values) {
            t.tileM = m, t.tileN = n, t.tileK = k, t.partM = partM, t.partN = partN;
            for (t.warpsK = 1; t.warpsK <= (problem.halos.empty() ? 1 : 4); t.warpsK *= 2) {
              if (t.threads() < kWarpSize || t.threads() > kMostThreads ||
                  (t.warpsAlongK() > 1 && !hasFewOutputs))
                continue;
              for (t.stages = 2; t.stages <= (target.gpu.hasAsyncCopies() ? 4 : 2); ++t.stages)
                all.push_back(t);
            }
          }
        }
      }
    }
  }
  return all;
}

Config configOf(const GemmProblem& problem, const GemmTiling& tiling) {
  Config config = tiling.config();
  if (!problem.halos.empty()) config["warps_k"] = tiling.warpsK;
  return config;
}

std::vector<Config> bestConfigs(const GemmProblem& problem, const Target& target) {
  constexpr size_t kOffered = 4;
  constexpr int64_t kBlocksToFill = 4;  // On each multiprocessor. A split that makes more gains nothing.
  const Ints splits = knobsOf(problem.arithmetic).back().values;
  struct Ranked {
    std::pair<bool, double> rank = {true, INFINITY};
    const GemmTiling* tiling = nullptr;
    int64_t split = 1;
  };
  const std::vector<GemmTiling> tilings = unsplitTilings(problem, target);
  std::vector<Ranked> ranked;
  Ranked unsplit;
  for (const GemmTiling& each : tilings) {
    GemmTiling t = each;
    const TiledProblem tiled(problem, t, target);
    if (!tiled.isLegal() || !tiled.isSafeDefault()) continue;
    Ranked& best = ranked.emplace_back();
    for (const int64_t split : splits) {
      t.splitK = split;
      if (split > 1 &&
          (tiled.blocks() > kBlocksToFill * target.gpu.multiprocessors || split * t.tileK > problem.k))
        break;
      const Ranked own{{tiled.starvesMemory(), tiled.seconds()}, &each, split};
      if (own.rank < best.rank) best = own;
      if (split == 1 && own.rank < unsplit.rank) unsplit = own;
    }
  }
  std::ranges::sort(ranked, {}, [](const Ranked& each) { return std::pair(each.rank, each.tiling); });
  ranked.resize(std::min(ranked.size(), kOffered));
  std::erase_if(ranked, [starves = !ranked.empty() && ranked[0].rank.first](const Ranked& each) {
    return each.rank.first != starves;
  });
  // Whole sums can be measured for a norm, which may be worth more than a split.
  if (!unsplit.rank.first && std::ranges::count(ranked, 1, &Ranked::split) == 0) ranked.push_back(unsplit);
  std::vector<Config> configs;
  for (const Ranked& each : ranked)
    configs.emplace_back(configOf(problem, *each.tiling))["split_k"] = each.split;
  return configs;
}

}  // namespace

// The sums, two sets of operands so that loads run ahead, and 24 for indices.
int64_t registersOf(const GemmTiling& t) {
  const int64_t operands = !t.arithmetic.usesTensorCores() ? 4 * t.partM + 2 * t.partN
                           : t.arithmetic.isSplit()        ? 2 * t.partN + 32
                                                           : (t.partM + t.partN) / 2;
  return t.sumsPerThread() + operands + 24;
}

int64_t halosOf(const GemmProblem& problem, const GemmTiling& tiling, const Target& target) {
  return TiledProblem(problem, tiling, target).halos();
}

LaunchCost costOf(const GemmProblem& problem, const GemmTiling& tiling, const Target& target) {
  return TiledProblem(problem, tiling, target).cost();
}

double gemmSeconds(const GemmProblem& problem, const Config& config, const Target& target) {
  return TiledProblem(problem, {config, problem.arithmetic}, target).seconds();
}

bool fitsInRegisters(const GemmProblem& problem, const Config& config, const Target& target) {
  return TiledProblem(problem, {config, problem.arithmetic}, target).fitsInRegisters();
}

// A network repeats its layers, and several passes ask about each.
std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, GemmProblem>, std::vector<Config>> known;
  std::string cards;
  for (const GpuCard& card : target.gpu.cards) cards += card.name;
  const std::lock_guard lock(mutex);
  const auto [entry, isNew] = known.try_emplace({cards, problem});
  if (isNew) entry->second = bestConfigs(problem, target);
  return entry->second;
}

std::vector<Config> gemmNeighbors(const GemmProblem& problem, const Config& config, const Target& target) {
  const GemmTiling current(config, problem.arithmetic);
  std::vector<Config> neighbors;
  for (const Knob& knob : knobsOf(problem.arithmetic)) {
    for (const int64_t value : knob.values) {
      if (value == current.*knob.field) continue;
      // Warps that share a sum stand in the way of a thinner slice or a larger tile, so they may give way.
      for (const int64_t warpsK :
           std::set<int64_t>{1, knob.field == &GemmTiling::warpsK ? 1 : current.warpsK}) {
        GemmTiling changed = current;
        changed.warpsK = warpsK;
        changed.*knob.field = value;
        keepThreadsWithinLimit(changed, knob);
        if (TiledProblem(problem, changed, target).isLegal())
          neighbors.emplace_back(configOf(problem, changed)).insert(config.begin(), config.end());
      }
    }
  }
  return neighbors;
}

}  // namespace kiln::gpu
