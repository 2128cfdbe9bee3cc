// Runs a kernel's blocks one at a time.
//
// A warp runs until all its lanes wait at a barrier, and only then does the next one start, which is the
// furthest apart that a GPU may let them drift. Lanes that branch apart go on as separate paths, the earliest
// first, and join when they meet. The order of blocks and warps flips from one launch to the next.
#pragma once

#include <span>

#include "test/cuda_sim/ptx/memory.h"
#include "test/cuda_sim/ptx/program.h"
#include "test/cuda_sim/ptx/traffic.h"

namespace kiln::ptx {

struct Grid {
  uint32_t blocks, threads, sharedBytes;
};

/// Throws what the kernel did wrong. Only one may run at a time. `traffic` may be null.
void runGrid(const Program& program, std::span<const uint64_t> parameters, Grid grid,
             const GlobalMemory& memory, Traffic* traffic);

}  // namespace kiln::ptx
