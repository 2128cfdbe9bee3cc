// Chooses the GEMM's knobs, by the work that each tiling gives a block.
#pragma once

#include <array>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/gemm.h"

namespace kiln::gpu {

constexpr std::array<int64_t, 6> kTileSizes = {16, 32, 64, 128, 256, 512};

/// The patches of one size that cover a conv, the inputs that each needs, and its extent along the first
/// axis.
struct Halo {
  int64_t patches, cells, depth;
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
  /// Whether the taps of a step read each other's rows of the halo.
  bool sharesRows = false;
  /// For each element of A, if it is computed as it is staged.
  double prologueInstructions = 0;
  /// Whether each piece of A has a tap to find, and padding to test for.
  bool gathersA = false;

  auto operator<=>(const GemmProblem&) const = default;
};

/// The few best legal configs. Only a conv with halos may have none.
std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target);
/// The legal configs in which one of the GEMM's knobs has another value. A tile may take its part along.
std::vector<Config> gemmNeighbors(const GemmProblem& problem, const Config& config, const Target& target);
double gemmSeconds(const GemmProblem& problem, const Config& config, const Target& target);
bool fitsInRegisters(const GemmProblem& problem, const Config& config, const Target& target);
LaunchCost costOf(const GemmProblem& problem, const GemmTiling& tiling, const Target& target);

/// 2 if a block has room to stage its next halo while it multiplies, and otherwise 1.
int64_t halosOf(const GemmProblem& problem, const GemmTiling& tiling, const Target& target);
/// For the addresses of a few pieces. A kernel that needs more is compiled again, for fewer blocks.
constexpr int64_t kRegistersToStage = 16;
/// Those that a thread needs to multiply, without any for staging.
int64_t registersOf(const GemmTiling& tiling);

}  // namespace kiln::gpu
