// What estimates assume of every GPU, beyond its data sheet. None of it is measured.
#pragma once

#include "lib/target/gpu_spec.h"

namespace kiln {

/// The gap between two dependent launches of a CUDA graph.
constexpr double kLaunchSeconds = 2.5e-6;
/// From the L2 cache to one multiprocessor: a sector in each clock.
constexpr double kCacheBytesPerClock = 32;
/// Of a load that misses the L2 cache.
constexpr double kLoadLatencyClocks = 600;
/// Every CUDA multiprocessor from Turing on has this many.
constexpr int64_t kMultiprocessorRegisters = 64 << 10;

/// A plain copy reaches four fifths of the data sheet's bandwidth.
inline double memoryRate(const GpuCard& card) { return 0.8 * card.memoryBytesPerSecond; }
/// With all multiprocessors asking at once, the L2 cache gives each five eighths of its own limit.
inline double cacheRate(const GpuCard& card) {
  return 0.625 * kCacheBytesPerClock * card.multiprocessors * card.clocksPerSecond;
}
/// What stays in the L2 cache from one launch to the next. The rest goes to data in passing, and on the
/// largest cards to copies in the cache's other half.
inline int64_t lastingCacheBytes(const GpuCard& card) { return card.cacheBytes / 2; }

}  // namespace kiln
