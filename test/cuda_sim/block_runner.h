// Runs a kernel's blocks one at a time, with a fiber for each thread.
//
// A warp runs until all its threads wait at a barrier, and only then does the next one start, which is the
// furthest apart that a GPU may let them drift. The order of blocks, warps and lanes flips from one block and
// one launch to the next, so a missing barrier shows whichever way it races. Shared memory starts as NaNs,
// and the target of an asynchronous copy holds NaNs until its wait.
#pragma once

#include <string>

#include "test/cuda_sim/thread.h"

namespace kiln::sim {

struct Grid {
  unsigned blocks, threads, sharedBytes;
};

/// Returns what the kernel did wrong, or nothing. Only one may run at a time.
std::string runGrid(const Entry& kernel, void** parameters, Grid grid);

}  // namespace kiln::sim
