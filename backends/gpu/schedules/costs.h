// Chooses the schedules' knobs, by a rough model of a GPU. Nothing in it is measured: rates are
// those of the cards in lib/target/gpu_spec.cpp, and the rest is counted from the generated code or assumed.
#pragma once

#include "backends/gpu/schedules/gemm.h"

namespace kiln::gpu {

/// A GEMM at typical sizes.
struct GemmProblem {
  int64_t batch, m, n, k;
  Arithmetic arithmetic;
  /// What it must read from and write to global memory.
  double bytes;
  /// Each operand's `run`.
  int64_t runA, runB;
};

/// The few best legal configs.
std::vector<Config> gemmConfigs(const GemmProblem& problem, const Target& target);
/// The legal configs in which one of the GEMM's knobs has another value. Other knobs stay.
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

/// For a launch that is bound by memory.
double streamSeconds(double bytes, const Target& target);
/// Of a node's inputs and outputs, at typical sizes.
double trafficOf(const Node& node);

}  // namespace kiln::gpu
