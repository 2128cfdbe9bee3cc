#include "backends/gpu/schedules/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/gpu/intrinsics.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

// Assumed: the gap between two dependent launches of a CUDA graph.
constexpr double kLaunchSeconds = 2.5e-6;
// Assumed: the share of a data sheet's memory bandwidth that a plain copy reaches.
constexpr double kReachableBandwidth = 0.8;
// Assumed for one multiprocessor: a sector from the L2 cache in each clock, and the wait for a load that
// misses it.
constexpr double kCacheBytesPerClock = 32, kLoadLatencyClocks = 600;
// Every CUDA multiprocessor from Turing on has this many registers.
constexpr int64_t kRegisters = 64 << 10;

struct Knob {
  const char* name;
  Ints values;
};

std::vector<Knob> knobsOf(Arithmetic arithmetic) {
  const Ints tiles = {16, 32, 64, 128, 256};
  const bool isWarp = arithmetic.usesTensorCores();
  const int64_t chunk = arithmetic.chunk();
  return {{"tile_m", tiles},
          {"tile_n", tiles},
          {"tile_k", {2 * chunk, 4 * chunk, 8 * chunk}},
          {"part_m", isWarp ? Ints{16, 32, 64} : Ints{1, 2, 4, 8}},
          {"part_n", isWarp ? Ints{16, 32, 64} : Ints{4, 8}},
          {"stages", {2, 3, 4}},
          {"split_k", {1, 2, 3, 4, 6, 8, 12, 16, 24, 32}}};
}

double real(int64_t n) { return static_cast<double>(n); }

/// A geometric mean, so that the slowest card does not decide for the others.
double meanOverCards(const Target& target, const std::function<double(const GpuCard&)>& seconds) {
  double logarithms = 0;
  for (const GpuCard& card : target.gpu.cards) logarithms += std::log(seconds(card));
  return std::exp(logarithms / real(std::ssize(target.gpu.cards)));
}

double streamSeconds(double bytes, const GpuCard& card) {
  return kLaunchSeconds + bytes / (kReachableBandwidth * card.memoryBytesPerSecond);
}

int64_t sumsPerThread(const GemmTiling& t) { return t.tileM * t.tileN / t.threads(); }

/// The accesses with which each thread stages one step.
int64_t piecesPerThread(const GemmProblem& problem, const GemmTiling& t) {
  const auto pieces = [&](int64_t outer, int64_t run) {
    return divideUp(outer * t.tileK / std::gcd(run, t.arithmetic.chunk()), t.threads());
  };
  return pieces(t.tileM, problem.runA) + pieces(t.tileN, problem.runB);
}

/// A rough bound on what ptxas takes: 40 for indices, the sums and half as many for their operands, and for
/// each piece its address, its mask and its 16 bytes.
int64_t registersPerThread(const GemmProblem& problem, const GemmTiling& t) {
  return 40 + sumsPerThread(t) * 3 / 2 + piecesPerThread(problem, t) * 8;
}

bool isLegal(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  // With more threads, each has under 255 registers. More pieces only make code too long to compile.
  constexpr int64_t kMostThreads = 256, kMostPieces = 32;
  return t.partM <= t.tileM && t.partN <= t.tileN && t.threads() >= kWarpSize &&
         t.threads() <= std::min<int64_t>(kMostThreads, target.gpu.maxThreadsPerBlock) &&
         t.sharedBytes() <= target.gpu.sharedBytes && piecesPerThread(problem, t) <= kMostPieces;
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
  const int64_t blocks =
      problem.batch * t.splitK * divideUp(problem.m, t.tileM) * divideUp(problem.n, t.tileN);
  const int64_t share = std::max<int64_t>(divideUp(blocks, card.multiprocessors), 1);
  const int64_t room = std::min(card.sharedBytes / t.sharedBytes(),
                                kRegisters / (registersPerThread(problem, t) * t.threads()));
  const double resident = real(std::clamp<int64_t>(room, 1, share));
  const double warps = resident * t.threads() / kWarpSize;

  const double issue = real(t.tileM * t.tileN * t.tileK) / multiplyRate(t, card) +
                       (real(piecesPerThread(problem, t)) * kClocksPerPiece + kClocksPerStep) * t.threads();
  const double fetch =
      real((t.tileM + t.tileN) * t.tileK * bytesOf(t.arithmetic.staged)) / kCacheBytesPerClock;
  const double step = std::max(std::max(issue, fetch) * (1 + kWarpsToHideLatency / warps),
                               kLoadLatencyClocks / real(std::max<int64_t>(t.stages - 1, 1)) / resident);
  // A block waits once for its first slice, and once for what its epilogue loads.
  const double ends = 2 * kLoadLatencyClocks / resident + real(t.tileM * t.tileN) * kClocksPerSum;
  return real(share) * (real(divideUp(divideUp(problem.k, t.tileK), t.splitK)) * step + ends) /
         card.clocksPerSecond;
}

double secondsOf(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  const double partBytes =
      t.splitK == 1 ? 0 : real(t.splitK * problem.batch) * real(problem.m) * real(problem.n) * sizeof(float);
  return meanOverCards(target, [&](const GpuCard& card) {
    // The longer of the two hides most of the other.
    const double first = std::hypot(kLaunchSeconds + tileSeconds(problem, t, card),
                                    streamSeconds(problem.bytes + partBytes, card));
    return t.splitK == 1 ? first : first + streamSeconds(partBytes, card);
  });
}

/// Every tiling with the usual depth and stages.
std::vector<Config> usualConfigs(Arithmetic arithmetic, const Target& target) {
  std::vector<Config> configs = {
      {{"tile_k", 4 * arithmetic.chunk()}, {"stages", target.gpu.hasAsyncCopies() ? 3 : 2}, {"split_k", 1}}};
  if (arithmetic.usesTensorCores()) configs.emplace_back(Config(configs[0]))["tile_k"] *= 2;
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

double tileSeconds(const GemmProblem& problem, const GemmTiling& t, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return tileSeconds(problem, t, card); });
}

std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target) {
  constexpr size_t kOffered = 4;
  const Ints splits = knobsOf(problem.arithmetic).back().values;
  std::vector<std::pair<double, Config>> ranked;
  for (Config& config : usualConfigs(problem.arithmetic, target)) {
    GemmTiling tiling(config, problem.arithmetic);
    if (!isLegal(problem, tiling, target) || !isSafeDefault(problem, tiling, target)) continue;
    std::pair<double, int64_t> best = {INFINITY, 1};
    for (const int64_t split : splits) {
      tiling.splitK = split;
      best = std::min(best, {secondsOf(problem, tiling, target), split});
    }
    config["split_k"] = best.second;
    ranked.emplace_back(best.first, std::move(config));
  }
  std::ranges::sort(ranked);
  std::vector<Config> best;
  for (size_t i = 0; i < std::min(ranked.size(), kOffered); ++i) best.push_back(ranked[i].second);
  return best;
}

std::vector<Config> gemmNeighbors(const GemmProblem& problem, const Config& config, const Target& target) {
  std::vector<Config> neighbors;
  for (const Knob& knob : knobsOf(problem.arithmetic)) {
    for (const int64_t value : knob.values) {
      Config changed = config;
      changed[knob.name] = value;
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
    return std::hypot(kLaunchSeconds + clocks / card.clocksPerSecond, streamSeconds(bytes, card));
  });
}

double streamSeconds(double bytes, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return streamSeconds(bytes, card); });
}

double trafficOf(const Node& node) {
  double bytes = real(typicalValue(node.output()->type.byteSize()));
  for (const Value* input : node.inputs) bytes += real(typicalValue(input->type.byteSize()));
  return bytes;
}

}  // namespace kiln::gpu
