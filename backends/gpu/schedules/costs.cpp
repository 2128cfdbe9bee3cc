#include "backends/gpu/schedules/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/gpu/intrinsics.h"
#include "lib/kernel/knobs.h"
#include "lib/target/gpu_rates.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kMostThreads = 256;  // With more, each has under 255 registers.

struct Knob {
  const char* name;
  Ints values;
};

std::vector<Knob> knobsOf(Arithmetic arithmetic) {
  const Ints tiles(kTileSizes.begin(), kTileSizes.end());
  const bool isWarp = arithmetic.usesTensorCores();
  const int64_t chunk = arithmetic.chunk();
  Ints depths = {2 * chunk, 4 * chunk, 8 * chunk};
  if (isWarp) depths.insert(depths.end(), {16 * chunk, 32 * chunk});
  return {{"tile_m", tiles},
          {"tile_n", tiles},
          {"tile_k", depths},
          {"part_m", isWarp ? Ints{16, 32, 64} : Ints{1, 2, 4, 8}},
          {"part_n", isWarp ? Ints{16, 32, 64} : Ints{4, 8}},
          {"stages", {2, 3, 4}},
          {"split_k", {1, 2, 3, 4, 6, 8, 12, 16, 24, 32}}};
}

double real(int64_t n) { return static_cast<double>(n); }

bool hasHalo(const GemmProblem& problem) { return !problem.halos.empty(); }
/// The rows of one slice of A in shared memory.
int64_t stagedRows(const GemmProblem& problem, const GemmTiling& t) {
  return hasHalo(problem) ? problem.halos.at(t.tileM).cells : t.tileM;
}

int64_t sharedBytes(const GemmProblem& problem, const GemmTiling& t) {
  if (!hasHalo(problem)) return t.sharedBytes();
  return (stagedRows(problem, t) * t.pitchA() + t.stages * problem.tapsPerStep * t.tileK * t.pitchB()) *
         bytesOf(t.arithmetic.staged);
}

int64_t blocksOf(const GemmProblem& problem, const GemmTiling& t) {
  const int64_t down = hasHalo(problem) ? problem.halos.at(t.tileM).patches : divideUp(problem.m, t.tileM);
  return problem.batch * t.splitK * down * divideUp(problem.n, t.tileN);
}

/// Of the partial sums that a split leaves.
double partBytesOf(const GemmProblem& problem, const GemmTiling& t) {
  const int64_t rows = hasHalo(problem) ? problem.halos.at(t.tileM).patches * t.tileM : problem.m;
  return t.splitK == 1 ? 0 : real(t.splitK * problem.batch) * real(rows) * real(problem.n) * sizeof(float);
}

/// Only all multiprocessors together reach the memory's bandwidth, which the estimate takes for granted.
bool starvesMemory(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  return blocksOf(problem, t) < target.gpu.multiprocessors &&
         problem.traffic.bytes + problem.traffic.sharedWithNeighbors + partBytesOf(problem, t) > kManyBytes;
}

int64_t sumsPerThread(const GemmTiling& t) { return t.warpsAlongK * t.tileM * t.tileN / t.threads(); }

/// The accesses with which each thread stages one step.
int64_t piecesPerThread(const GemmProblem& problem, const GemmTiling& t) {
  const auto pieces = [&](int64_t outer, int64_t run) {
    return divideUp(outer * t.tileK / std::gcd(run, t.arithmetic.chunk()), t.threads());
  };
  return divideUp(pieces(stagedRows(problem, t), problem.runA), problem.stepsPerSlice) +
         pieces(problem.tapsPerStep * t.tileN, problem.runB);
}

/// A rough bound on what ptxas takes: 40 for indices, the sums and half as many for their operands, and for
/// each piece its address, its mask and its 16 bytes. A prologue, such as two norms and their sum, doubles
/// that.
int64_t registersPerThread(const GemmProblem& problem, const GemmTiling& t) {
  return 40 + sumsPerThread(t) * 3 / 2 + piecesPerThread(problem, t) * (problem.mayHavePrologue ? 16 : 8);
}

bool isLegal(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  constexpr int64_t kMostPieces = 32;  // More only make code too long to compile.
  if (hasHalo(problem) && t.warpsAlongK > 1) return false;
  return t.partM <= t.tileM && t.partN <= t.tileN && t.threads() >= kWarpSize &&
         t.threads() <= std::min<int64_t>(kMostThreads, target.gpu.maxThreadsPerBlock) &&
         sharedBytes(problem, t) <= target.gpu.sharedBytes && piecesPerThread(problem, t) <= kMostPieces;
}

bool isSafeDefault(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  // A thread may have 255 registers. The rest is left for the epilogue.
  constexpr int64_t kRegistersWithoutSpills = 216, kPortableThreads = 64, kPortableSums = 32;
  // An OpenCL device is unknown, and many have few registers for each thread and for each group.
  const bool isPortable = t.threads() <= kPortableThreads && sumsPerThread(t) <= kPortableSums;
  return registersPerThread(problem, t) <= kRegistersWithoutSpills &&
         (target.device == Device::Cuda || isPortable);
}

/// Multiply-adds in a clock of one multiprocessor. A part uses each value that it loads from shared memory
/// `reuse` times, and reaches half the peak where a load takes as long as its uses (assumed: at 1.5 and 12).
double multiplyRate(const GemmTiling& t, const GpuCard& card) {
  constexpr double kDotsPerClock = 64;  // `dp4a` runs on the integer units.
  const double reuse = real(t.partM * t.partN) / real(t.partM + t.partN);
  if (!t.arithmetic.usesTensorCores())
    return (t.arithmetic.isInteger() ? kDotsPerClock : card.fmasPerClock) * reuse / (reuse + 1.5);
  return card.halfProductsPerClock * 2.0 / bytesOf(t.arithmetic.staged) * reuse / (reuse + 12);
}

double tileSeconds(const GemmProblem& problem, const GemmTiling& t, const GpuCard& card) {
  // A thread's instructions, at 64 in a clock: to stage a piece, to finish a sum, and to go round the loop.
  constexpr double kClocksPerPiece = 20.0 / 64, kClocksPerSum = 8.0 / 64, kClocksPerStep = 24.0 / 64;
  constexpr double kWarpsToHideLatency =
      2;  // Assumed: with this many, a multiprocessor is busy half the time.
  const int64_t share = std::max<int64_t>(divideUp(blocksOf(problem, t), card.multiprocessors), 1);
  const int64_t room = std::min(card.sharedBytes / sharedBytes(problem, t),
                                kMultiprocessorRegisters / (registersPerThread(problem, t) * t.threads()));
  const double resident = real(std::clamp<int64_t>(room, 1, share));
  const double warps = resident * t.threads() / kWarpSize;

  const double issue = real(t.tileM * t.tileN * t.tileK * problem.tapsPerStep) / multiplyRate(t, card) +
                       (real(piecesPerThread(problem, t)) * kClocksPerPiece + kClocksPerStep) * t.threads();
  const double lines =
      real(stagedRows(problem, t)) / real(problem.stepsPerSlice) + real(problem.tapsPerStep * t.tileN);
  const double fetch = lines * real(t.tileK * bytesOf(t.arithmetic.staged)) / kCacheBytesPerClock;
  const double step = std::max(std::max(issue, fetch) * (1 + kWarpsToHideLatency / warps),
                               kLoadLatencyClocks / real(std::max<int64_t>(t.stages - 1, 1)) / resident);
  // A block waits once for its first slice, and once for what its epilogue loads.
  const double ends =
      2 * kLoadLatencyClocks / resident + real(t.warpsAlongK * t.tileM * t.tileN) * kClocksPerSum;
  // No pipeline hides the wait for a halo.
  const double slice =
      real(problem.stepsPerSlice) * step + (hasHalo(problem) ? kLoadLatencyClocks / resident : 0);
  return real(share) * (real(divideUp(divideUp(problem.k, t.tileK), t.splitK)) * slice + ends) /
         card.clocksPerSecond;
}

double secondsOf(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  const double partBytes = partBytesOf(problem, t);
  Traffic traffic = problem.traffic;
  traffic.bytes += partBytes;
  return meanOverCards(target, [&](const GpuCard& card) {
    // The longer of the two hides most of the other.
    const double first =
        std::hypot(kLaunchSeconds + tileSeconds(problem, t, card), streamSeconds(traffic, card));
    return t.splitK == 1 ? first : first + streamSeconds({partBytes}, card);
  });
}

/// Where a tile has grown past what a block's threads cover, its parts grow with it.
void keepThreadsWithinLimit(Config& config, const std::string& changed, Arithmetic arithmetic) {
  for (const Knob& knob : knobsOf(arithmetic)) {
    const std::string_view name = knob.name;
    if (!(changed == "tile_m" && name == "part_m") && !(changed == "tile_n" && name == "part_n")) continue;
    int64_t& part = config[knob.name];
    while (GemmTiling(config, arithmetic).threads() > kMostThreads && part < knob.values.back()) part *= 2;
  }
}

/// Every tiling with the usual depth and stages.
std::vector<Config> usualConfigs(const GemmProblem& problem, const Target& target) {
  const Arithmetic arithmetic = problem.arithmetic;
  std::vector<Config> configs = {
      {{"tile_k", 4 * arithmetic.chunk()}, {"stages", target.gpu.hasAsyncCopies() ? 3 : 2}, {"split_k", 1}}};
  if (arithmetic.usesTensorCores()) configs.emplace_back(Config(configs[0]))["tile_k"] *= 2;
  if (hasHalo(problem)) configs.emplace_back(Config(configs[0]))["tile_k"] /= 2;
  // With so few outputs, tiles of a usual size leave multiprocessors without a block.
  constexpr int64_t kUsualTile = 64 * 64;
  if (arithmetic.usesTensorCores() &&
      problem.batch * problem.m * problem.n < target.gpu.multiprocessors * kUsualTile) {
    for (const int64_t chunks : {16, 32})
      configs.emplace_back(Config(configs[0]))["tile_k"] = chunks * arithmetic.chunk();
  }
  for (const Knob& knob : knobsOf(arithmetic)) {
    if (configs[0].contains(knob.name)) continue;
    std::vector<Config> longer;
    for (const Config& config : configs) {
      for (const int64_t value : knob.values) longer.emplace_back(config)[knob.name] = value;
    }
    configs = std::move(longer);
  }
  return configs;
}

}  // namespace

double meanOverCards(const Target& target, const std::function<double(const GpuCard&)>& seconds) {
  double logarithms = 0;
  for (const GpuCard& card : target.gpu.cards) logarithms += std::log(seconds(card));
  return std::exp(logarithms / real(std::ssize(target.gpu.cards)));
}

double streamSeconds(const Traffic& traffic, const GpuCard& card) {
  const double sharedRate =
      traffic.workingSet <= real(lastingCacheBytes(card)) ? cacheRate(card) : memoryRate(card);
  return kLaunchSeconds + traffic.bytes / memoryRate(card) +
         traffic.sharedWithNeighbors / std::max(sharedRate, memoryRate(card));
}

double tileSeconds(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return tileSeconds(problem, t, card); });
}

std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target) {
  constexpr size_t kOffered = 4;
  const Ints splits = knobsOf(problem.arithmetic).back().values;
  using Rank = std::pair<bool, double>;
  std::vector<std::pair<Rank, Config>> ranked, unsplit;
  for (Config& config : usualConfigs(problem, target)) {
    GemmTiling tiling(config, problem.arithmetic);
    if (!isLegal(problem, tiling, target) || !isSafeDefault(problem, tiling, target)) continue;
    const auto rankWith = [&](int64_t split) {
      tiling.splitK = split;
      return Rank(starvesMemory(problem, tiling, target), secondsOf(problem, tiling, target));
    };
    if (const Rank rank = rankWith(1); !rank.first) unsplit.emplace_back(rank, config);
    config["split_k"] = std::ranges::min(splits, {}, rankWith);
    ranked.emplace_back(rankWith(config["split_k"]), std::move(config));
  }
  std::ranges::sort(ranked);
  std::vector<Config> best;
  for (const auto& [rank, config] : ranked) {
    if (best.size() < kOffered && rank.first == ranked[0].first.first) best.push_back(config);
  }
  // Whole sums can be measured for a norm, which may be worth more than a split.
  if (!unsplit.empty() && std::ranges::count(best, std::ranges::min(unsplit).second) == 0)
    best.push_back(std::ranges::min(unsplit).second);
  return best;
}

std::vector<Config> gemmNeighbors(const GemmProblem& problem, const Config& config, const Target& target) {
  std::vector<Config> neighbors;
  for (const Knob& knob : knobsOf(problem.arithmetic)) {
    for (const int64_t value : knob.values) {
      Config changed = config;
      changed[knob.name] = value;
      keepThreadsWithinLimit(changed, knob.name, problem.arithmetic);
      if (changed != config && isLegal(problem, {changed, problem.arithmetic}, target))
        neighbors.push_back(std::move(changed));
    }
  }
  return neighbors;
}

double gemmSeconds(const GemmProblem& problem, const Config& config, const Target& target) {
  return secondsOf(problem, {config, problem.arithmetic}, target);
}

double sparseSeconds(const SparseProblem& problem, const SparseTiling& t, const Target& target) {
  constexpr double kImbalance = 1.5;        // Assumed: a warp waits for its longest panel.
  constexpr double kAddressesPerClock = 4;  // Assumed: the separate lines that the L1 cache looks up.
  constexpr double kClocksPerTrip = kLoadLatencyClocks / 4;  // The loop keeps four blocks in flight.
  const int64_t panels = divideUp(problem.outputs, t.block), parts = t.block / t.lanes();
  const int64_t warps = divideUp(divideUp(problem.rows, t.rows) * panels * parts * t.team, kWarpSize);
  const double trips = kImbalance * std::ceil(problem.blocks / real(panels * t.team));
  // Only the threads of one panel read the same input.
  const double gather = std::max(1.0, kWarpSize / real(parts) / kAddressesPerClock);
  const double fetch = real(kWarpSize * t.lanes()) * sizeof(float) / kCacheBytesPerClock;
  const double sums = real(t.rows * t.lanes());
  // A warp's FMA takes half a clock, and each round of a team's sum a shuffle and an addition.
  const double issue =
      trips * (real(t.rows + 1) * gather + fetch + sums / 2) + 2 * sums * std::log2(real(2 * t.team));
  const double bytes =
      (real(problem.rows * (problem.inputs + problem.outputs)) + problem.blocks * real(t.block + 1)) *
      sizeof(float);
  return meanOverCards(target, [&](const GpuCard& card) {
    // Before its first trip, a thread waits a whole latency for its panel's bounds.
    const double clocks = std::hypot(real(divideUp(warps, card.multiprocessors)) * issue,
                                     trips * kClocksPerTrip + kLoadLatencyClocks);
    return std::hypot(kLaunchSeconds + clocks / card.clocksPerSecond, streamSeconds({bytes}, card));
  });
}

double streamSeconds(const Traffic& traffic, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return streamSeconds(traffic, card); });
}

double storedBytes(const Value* tensor, const Target& target) {
  const bool isHalved = tensor->dtype() == DType::F32 &&
                        (target.precision == Precision::Fp16 || target.precision == Precision::Bf16);
  return real(typicalValue(tensor->type.byteSize())) / (isHalved ? 2 : 1);
}

Traffic trafficOf(const Node& node, const Target& target) {
  Traffic traffic{storedBytes(node.output(), target)};
  for (const Value* input : node.inputs) traffic.bytes += storedBytes(input, target);
  return traffic;
}

}  // namespace kiln::gpu
