// The machine model behind the CPU's cost estimates. Only the ratios between estimates matter.
#pragma once

#include <algorithm>
#include <string>

#include "lib/graph/integer_ops.h"

namespace kiln::cpu {

constexpr double kCyclesPerSecond = 3e9;
/// For each core, with the others as busy.
constexpr double kMemoryBytesPerCycle = 4;
constexpr double kL3BytesPerCycle = 14;

/// The cycles of arithmetic and of memory traffic that prefetching mostly hides behind each other.
inline double overlapped(double arithmetic, double traffic) {
  return std::max(arithmetic, traffic) + 0.25 * std::min(arithmetic, traffic);
}

inline double typical(Expr e) { return static_cast<double>(std::max<int64_t>(typicalValue(e), 1)); }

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
