// Chooses the schedules' knobs, by a rough model of a GPU. Nothing in it is measured: rates are
// those of the cards in gpu_spec.cpp.
#pragma once

#include <array>

#include "backends/gpu/schedules/gemm.h"

namespace kiln::gpu {

/// What a launch reads from and writes to global memory.
struct Traffic {
  double bytes = 0;
  /// Further bytes that it shares with the launches next to it, and all that those touch in the meantime. If
  /// that fits in the L2 cache, these never reach memory.
  double sharedWithNeighbors = 0, workingSet = 0;
};

/// A launch that moves more needs a block for every multiprocessor. On the fastest cards, fewer bytes pass in
/// the time of a launch.
constexpr double kManyBytes = 8e6;

constexpr std::array<int64_t, 5> kTileSizes = {16, 32, 64, 128, 256};

/// The patches of one size that cover a conv, and the inputs that each needs.
struct Halo {
  int64_t patches, cells;
  auto operator<=>(const Halo&) const = default;
};

/// A GEMM at typical sizes.
struct GemmProblem {
  int64_t batch, m, n, k;
  Arithmetic arithmetic;
  Traffic traffic;
  /// Each operand's `run`.
  int64_t runA, runB;
  /// For a conv that stages halos, by `tile_m`. Its k counts channels, and a slice of A serves all taps.
  std::map<int64_t, Halo> halos;
  int64_t tapsPerStep = 1, stepsPerSlice = 1;
  /// Whether fusion may have A computed as it is staged.
  bool mayHavePrologue = false;
};

/// The few best legal configs. Only a conv with halos may have none.
std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target);
/// The legal configs in which one of the GEMM's knobs has another value. A tile may take its part along.
std::vector<Config> gemmNeighbors(const GemmProblem& problem, const Config& config, const Target& target);
double gemmSeconds(const GemmProblem& problem, const Config& config, const Target& target);

/// For the multiprocessors alone, as if global memory kept up.
double tileSeconds(const GemmProblem& problem, const GemmTiling& tiling, const Target& target);
/// A product with a pruned weight, at typical sizes.
struct SparseProblem {
  int64_t rows, inputs, outputs;
  double blocks;
};
struct SparseTiling {
  int64_t block, rows, team;

  /// The columns of one thread.
  int lanes() const { return block < 4 ? static_cast<int>(block) : 4; }
};
double sparseSeconds(const SparseProblem& problem, const SparseTiling& tiling, const Target& target);

/// A geometric mean, so that the slowest card does not decide for the others.
double meanOverCards(const Target& target, const std::function<double(const GpuCard&)>& seconds);

/// For a launch that is bound by memory.
double streamSeconds(const Traffic& traffic, const GpuCard& card);
double streamSeconds(const Traffic& traffic, const Target& target);
/// At typical sizes, and as 16-bit numbers where --precision may store or pack it so.
double storedBytes(const Value* tensor, const Target& target);
/// Of a node's inputs and outputs.
Traffic trafficOf(const Node& node, const Target& target);

}  // namespace kiln::gpu
