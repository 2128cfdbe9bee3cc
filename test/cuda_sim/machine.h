// The state of the test driver, a libcuda.so.1 that executes the PTX of an unchanged Kiln module on the host.
//
// It is stricter than a GPU. Work waits in its stream until that is synchronised, every handle and range is
// checked, and a fault is reported on stderr. It says nothing about speed. Its settings:
//   KILN_CUDA_SIM_ARCH     80 for sm_80; by default the newest. 87 and 110 are Tegra cards.
//   KILN_CUDA_SIM_VERSION  the driver's, such as 12040
//   KILN_CUDA_SIM_MEMORY   in bytes
//   KILN_CUDA_SIM_LATENCY  the seconds that the GPU seems to idle before each launch or graph from the host
//   KILN_CUDA_SIM_COUNTS   a file that gets a line of JSON for each launch, with its traffic
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "test/cuda_sim/ptx/memory.h"

namespace kiln::sim {
using Work = std::function<void()>;
}

// cuda.h leaves its handles for the driver to define.
struct CUctx_st {
  int references = 0;
  CUresult stickyError = CUDA_SUCCESS;
};
struct CUstream_st {
  std::vector<kiln::sim::Work> queued, captured;
  bool isCapturing = false;
};

namespace kiln::sim {

struct Machine {
  CUctx_st context;
  CUstream_st defaultStream;
  ptx::GlobalMemory memory;
  std::map<const void*, std::shared_ptr<void>> objects;
  int64_t graphLaunches = 0, captures = 0, ptxLoads = 0;
  double idleSeconds = 0;
};
extern Machine& machine;

int64_t setting(const char* name, int64_t byDefault);
int architecture();
int driverVersion();
constexpr int kRoomiestGpu = 90;
/// That a block may have: on the chosen GPU, or if there is none, on this one.
int sharedBytesOr(int architecture);

/// Unless `condition` holds, ends the driver's function with `result`.
void require(bool condition, CUresult result = CUDA_ERROR_INVALID_VALUE);
/// The body of a driver's function that needs a current context.
CUresult inContext(const std::function<void()>& action);
CUresult release(const void* handle);

/// Checks a launch, and takes its parameters.
Work launchOf(const CUDA_KERNEL_NODE_PARAMS& launch);
/// Check their ranges.
Work copyOf(CUdeviceptr to, CUdeviceptr from, size_t bytes);
Work fillOf(CUdeviceptr to, unsigned char value, size_t bytes);

void enqueue(CUstream stream, Work work);
/// What the GPU does while a launch is on its way to it, unless the stream only captures.
void idle(CUstream stream);

template <typename T>
T* make() {
  const auto object = std::make_shared<T>();
  machine.objects[object.get()] = object;
  return object.get();
}

template <typename T>
T& live(T* handle) {
  require(machine.objects.contains(handle), CUDA_ERROR_INVALID_HANDLE);
  return *handle;
}

}  // namespace kiln::sim
