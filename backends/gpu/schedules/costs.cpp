#include "backends/gpu/schedules/costs.h"

#include <algorithm>
#include <cmath>

#include "lib/kernel/knobs.h"

namespace kiln::gpu {

double meanOverCards(const Target& target, const std::function<double(const GpuCard&)>& seconds) {
  double product = 1;
  for (const GpuCard& card : target.gpu.cards) product *= seconds(card);
  return std::pow(product, 1 / real(std::ssize(target.gpu.cards)));
}

double secondsOf(const LaunchCost& launch, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return launch.secondsOn(card); });
}

double streamSeconds(const Traffic& traffic, const Target& target) {
  return meanOverCards(target, [&](const GpuCard& card) { return kiln::streamSeconds(traffic, card); });
}

double storedBytes(const Value* tensor, const Target& target) {
  const bool isHalved = tensor->dtype() == DType::F32 && halfType(target);
  return real(typicalValue(tensor->type.byteSize())) / (isHalved ? 2 : 1);
}

Traffic trafficOf(const Node& node, const Target& target) {
  Traffic traffic{storedBytes(node.output(), target)};
  for (const Value* input : node.inputs) traffic.bytes += storedBytes(input, target);
  return traffic;
}

double prologueInstructions(const Node& node) {
  constexpr double kForAny = 2;  // The mask and a cast.
  double instructions = 0;
  for (const Node* member : expectedPrologue(node.inputs[0]))
    instructions += member->op->expression ? instructionsOf(*member->op->expression) : 1;
  return instructions > 0 ? instructions + kForAny : 0;
}

void keepResident(Kernel& kernel, int64_t registers) {
  Function& function = kernel.stages.back().function;
  const Expr blocks = kernel.stages.back().blocks;
  const BlockSize size{function.threadsPerBlock, registers, typicalValue(sharedMemoryOf(function).bytes)};
  for (const GpuCard& card : kernel.target.gpu.cards) {
    const int64_t useful = std::max<int64_t>(divideUp(typicalValue(blocks), card.multiprocessors), 1);
    function.residentBlocks =
        std::max(function.residentBlocks, static_cast<int>(std::min(size.residentOn(card), useful)));
  }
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
    return kLaunchSeconds +
           std::hypot(clocks / card.clocksPerSecond, kiln::streamSeconds({bytes}, card) - kLaunchSeconds);
  });
}

}  // namespace kiln::gpu
