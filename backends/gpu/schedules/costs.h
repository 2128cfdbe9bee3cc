// What the schedules' estimates share. The model behind them is lib/target/launch_cost.h.
#pragma once

#include "lib/kernel/kernel.h"
#include "lib/target/launch_cost.h"

namespace kiln::gpu {

/// A launch that moves more needs a block for every multiprocessor. On the fastest cards, fewer bytes pass in
/// the time of a launch.
constexpr double kManyBytes = 8e6;

inline double real(int64_t n) { return static_cast<double>(n); }

/// A geometric mean, so that the slowest card does not decide for the others.
double meanOverCards(const Target& target, const std::function<double(const GpuCard&)>& seconds);
double secondsOf(const LaunchCost& launch, const Target& target);
/// For a launch that is bound by memory.
double streamSeconds(const Traffic& traffic, const Target& target);

/// At typical sizes, and as 16-bit numbers where --precision may store or pack it so.
double storedBytes(const Value* tensor, const Target& target);
/// Of a node's inputs and outputs.
Traffic trafficOf(const Node& node, const Target& target);
/// A thread's instructions for each element of the node's first input, if fusion computes that as it is
/// loaded. It is 0 where the input is stored anyway.
double prologueInstructions(const Node& node);

/// Lets the threads of the kernel's last stage have all the registers that remain once as many blocks share a
/// multiprocessor as would with `registers` each.
void keepResident(Kernel& kernel, int64_t registers);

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

}  // namespace kiln::gpu
