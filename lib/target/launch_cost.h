// How long a GPU takes for a launch. Schedules choose their knobs by this model, from the work that they
// expect, and `kiln inspect` reports by it, from the work in the loop IR.
#pragma once

#include "lib/ir/expr.h"
#include "lib/target/gpu_spec.h"

namespace kiln {

constexpr int kWarpSize = 32;
/// A thread may have no more.
constexpr int64_t kMostRegisters = 255;
/// From the L2 cache to one multiprocessor, when all of them ask.
constexpr double kCacheBytesPerClock = 24;
/// Of a load that misses the L1 cache.
constexpr double kLoadLatencyClocks = 600;

/// For one lane of a float op. A function such as `exp` takes several steps, one on a unit of an eighth the
/// rate.
inline double instructionsOf(Op op) { return op == Op::Div || (op >= Op::Sqrt && op <= Op::Fmod) ? 6 : 1; }

/// What one block asks of its multiprocessor. An instruction counts once for a warp.
struct BlockWork {
  double instructions = 0;    ///< Of all kinds.
  double fmas = 0;            ///< Those that need the FMA units. A `dp4a` counts twice.
  double matrixProducts = 0;  ///< `mma`, over 32 bytes of depth.
  double sharedBytes = 0;     ///< Through shared memory and the L1 cache, which move 128 in a clock.
  double cacheBytes = 0;      ///< To and from the L2 cache.
  /// Latencies of loads, one after another: those in which the block does nothing, and those that a pipeline
  /// runs beside its other work.
  double waits = 0, pipelinedWaits = 0;

  void add(const BlockWork& other, double times = 1);
};

/// What a launch reads from and writes to global memory, each byte once.
struct Traffic {
  double bytes = 0;
  /// Further bytes that it shares with the launches next to it, and all that those touch in the meantime. If
  /// that fits in the L2 cache, these never reach memory.
  double sharedWithNeighbors = 0, workingSet = 0;

  auto operator<=>(const Traffic&) const = default;
};

/// What a block holds while it runs.
struct BlockSize {
  int64_t threads, registers, sharedBytes;

  /// How many fit on a multiprocessor.
  int64_t residentOn(const GpuCard& card) const;
};

struct LaunchCost {
  int64_t blocks;
  BlockSize size;
  BlockWork work;
  Traffic traffic;

  double secondsOn(const GpuCard& card) const;
};

/// What a node of a CUDA graph takes that does nothing. Assumed.
constexpr double kLaunchSeconds = 2.5e-6;

/// For a launch that is bound by memory.
double streamSeconds(const Traffic& traffic, const GpuCard& card);
/// What stays in the L2 cache from one launch to the next. The rest goes to data in passing, and on the
/// largest cards to copies in the cache's other half.
inline int64_t lastingCacheBytes(const GpuCard& card) { return card.cacheBytes / 2; }

}  // namespace kiln
