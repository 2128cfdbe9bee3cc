// Finds the CUDA source that a module holds beside a cubin or PTX, and compiles it for the host.
#pragma once

#include <map>
#include <string>

#include "test/cuda_sim/thread.h"

namespace kiln::sim {

struct HostKernel {
  std::string name;
  Entry entry;
  unsigned mostThreads;
};

struct HostImage {
  bool isCubin;
  int architecture;
  std::map<std::string, HostKernel> kernels;
};

/// `image` points into a loaded module. Results are cached in the folder "cache" beside the test driver.
HostImage compileForHost(const void* image);

}  // namespace kiln::sim
