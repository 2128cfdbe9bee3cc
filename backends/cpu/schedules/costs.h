// The machine model behind the CPU's cost estimates. An estimate is the time that all threads spend, waiting
// included. Only the ratios between estimates matter.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "lib/graph/integer_ops.h"
#include "lib/target/target.h"

namespace kiln::cpu {

constexpr double kCyclesPerSecond = 3e9;

/// Measured over estimated time, relative to the direct conv's, as tools/fit_estimates.py finds it on Zen 4.
constexpr double kWinogradScale = 1.0, kPlanarScale = 1.0, kDepthwiseScale = 1.3, kLongStencilScale = 1.6;

/// For each thread, with the others as busy.
inline double memoryBytesPerCycle(const CpuSpec& cpu) {
  return std::min(cpu.coreMemoryBytesPerCycle, cpu.memoryBytesPerCycle / cpu.threads);
}

/// The cycles of arithmetic and of memory traffic, of which prefetching hides about three quarters of the
/// lesser.
inline double overlapped(double arithmetic, double traffic) {
  return std::max(arithmetic, traffic) + 0.25 * std::min(arithmetic, traffic);
}

/// By how much equal tasks take longer than their work, when the last of them leave threads idle.
inline double imbalance(double tasks, const CpuSpec& cpu) {
  return std::ceil(tasks / cpu.threads) * cpu.threads / tasks;
}

/// To write a tensor or to read it, from the nearest cache that has room for it beside the next.
inline double trafficCycles(double bytes, const CpuSpec& cpu) {
  if (cpu.isBareMetal() || 4 * bytes <= static_cast<double>(cpu.l2BytesPerThread() * cpu.threads)) return 0;
  return bytes /
         (4 * bytes <= static_cast<double>(cpu.l3Bytes) ? cpu.l3BytesPerCycle : memoryBytesPerCycle(cpu));
}

/// Of a product that works for `cycles` in equal `tasks`, while its input and its result pass through.
inline double productSeconds(const Node& node, double cycles, double tasks, const CpuSpec& cpu) {
  const double traffic = trafficCycles(typical(node.inputs[0]->type.byteSize()), cpu) +
                         trafficCycles(typical(node.output()->type.byteSize()), cpu);
  return imbalance(std::max(tasks, 1.0), cpu) * overlapped(cycles, traffic) / kCyclesPerSecond;
}

/// For a vector of a stencil's outputs: each multiplication with its share of the loads, and a store.
/// Measured on Zen 3 and Zen 4.
inline double stencilCycles(double taps, const CpuSpec& cpu) {
  return (0.2 + 0.5 * cpu.vectorPasses) * taps + 2;
}

/// The schedules compute in F32, which serves the narrower floats too, or on bytes.
inline std::string refuseUnlessSingle(const Node& node) {
  const DType dtype = node.output()->dtype();
  return computeType(dtype) == DType::F32 || isIntegerProduct(node)
             ? ""
             : "it computes in f32, not " + std::string(nameOf(dtype));
}

/// `config` with each of `knobs` in turn set to each of its other values.
inline std::vector<Config> varied(const Config& config, const std::map<std::string, Ints>& knobs) {
  std::vector<Config> configs;
  for (const auto& [knob, values] : knobs) {
    for (const int64_t value : values) {
      if (value != config.at(knob)) configs.emplace_back(config)[knob] = value;
    }
  }
  return configs;
}

}  // namespace kiln::cpu
