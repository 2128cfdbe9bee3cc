// What each launch of a GPU module asks of a card, and how long the cost model says that it takes.
#pragma once

#include "lib/kernel/device_code.h"
#include "lib/kernel/plan.h"

namespace kiln {

/// At typical sizes.
struct LaunchEstimate {
  int kernel;  ///< Into Plan::kernels.
  std::string name;
  int64_t rounds;  ///< How often it runs in one run of its kernel. All else is of one round.
  int64_t blocks, threads, sharedBytes;
  DeviceImage::Resources resources;  ///< Zero unless there is a cubin.
  /// The threads that fit on a multiprocessor, over the most that it can hold.
  double occupancy;
  /// Of global memory, each once.
  double bytes;
  double seconds;
  /// It has work worth sharing, but blocks for fewer than half of the multiprocessors.
  bool leavesCardIdle;
};

/// The largest of the cards that the module has code for.
GpuCard cardToEstimate(const GpuSpec& gpu, const DeviceCode& code);
std::vector<LaunchEstimate> estimateLaunches(const Plan& plan, const DeviceCode& code, const GpuCard& card);

}  // namespace kiln
