// The part of the CUDA driver API that the runtime calls. test/gpu holds it against cuda.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kiln::runtime::cuda {

using Handle = void*;
using Address = uint64_t;

/// CUDA_KERNEL_NODE_PARAMS
struct KernelNode {
  Handle function;
  unsigned grid[3], block[3], sharedBytes;
  void **parameters, **extra;
  Handle kernel, context;
};
/// CUDA_MEMSET_NODE_PARAMS
struct ClearNode {
  Address to;
  size_t pitch;
  unsigned value, elementBytes;
  size_t width, height;
};
/// CUDA_MEMCPY3D
struct CopyNode {
  struct Side {
    size_t x, y, z, level;
    int memoryType;
    const void* host;
    Address device;
    Handle array, reserved;
    size_t pitch, height;
  } from, to;
  size_t bytes, height, depth;
};

// X(name in cuda.h, suffix of its symbol, parameters...). Each returns a CUresult, and CUDA 12.0 has them
// all.
#define KILN_CUDA_FUNCTIONS(X)                                                                        \
  X(cuInit, "", unsigned)                                                                             \
  X(cuDriverGetVersion, "", int*)                                                                     \
  X(cuGetErrorString, "", int, const char**)                                                          \
  X(cuDeviceGet, "", int*, int)                                                                       \
  X(cuDeviceGetAttribute, "", int*, int, int)                                                         \
  X(cuDevicePrimaryCtxRetain, "", Handle*, int)                                                       \
  X(cuDevicePrimaryCtxRelease, "_v2", int)                                                            \
  X(cuCtxPushCurrent, "_v2", Handle)                                                                  \
  X(cuCtxPopCurrent, "_v2", Handle*)                                                                  \
  X(cuModuleLoadData, "", Handle*, const void*)                                                       \
  X(cuModuleUnload, "", Handle)                                                                       \
  X(cuModuleGetFunction, "", Handle*, Handle, const char*)                                            \
  X(cuFuncSetAttribute, "", Handle, int, int)                                                         \
  X(cuMemAlloc, "_v2", Address*, size_t)                                                              \
  X(cuMemFree, "_v2", Address)                                                                        \
  X(cuMemcpyHtoDAsync, "_v2", Address, const void*, size_t, Handle)                                   \
  X(cuMemcpyDtoHAsync, "_v2", void*, Address, size_t, Handle)                                         \
  X(cuMemcpyDtoDAsync, "_v2", Address, Address, size_t, Handle)                                       \
  X(cuMemsetD8Async, "", Address, unsigned char, size_t, Handle)                                      \
  X(cuLaunchKernel, "", Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)                                                                           \
  X(cuStreamCreate, "", Handle*, unsigned)                                                            \
  X(cuStreamDestroy, "_v2", Handle)                                                                   \
  X(cuStreamSynchronize, "", Handle)                                                                  \
  X(cuStreamIsCapturing, "", Handle, int*)                                                            \
  X(cuGraphCreate, "", Handle*, unsigned)                                                             \
  X(cuGraphAddKernelNode, "_v2", Handle*, Handle, const Handle*, size_t, const KernelNode*)           \
  X(cuGraphAddMemcpyNode, "", Handle*, Handle, const Handle*, size_t, const CopyNode*, Handle)        \
  X(cuGraphAddMemsetNode, "", Handle*, Handle, const Handle*, size_t, const ClearNode*, Handle)       \
  X(cuGraphAddEventRecordNode, "", Handle*, Handle, const Handle*, size_t, Handle)                    \
  X(cuGraphInstantiateWithFlags, "", Handle*, Handle, uint64_t)                                       \
  X(cuGraphLaunch, "", Handle, Handle)                                                                \
  X(cuGraphDestroy, "", Handle)                                                                       \
  X(cuGraphExecDestroy, "", Handle)                                                                   \
  X(cuEventCreate, "", Handle*, unsigned)                                                             \
  X(cuEventDestroy, "_v2", Handle)                                                                    \
  X(cuEventElapsedTime, "", float*, Handle, Handle)

struct Driver {
#define KILN_DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);
  KILN_CUDA_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
};

constexpr int kErrorOutOfMemory = 2, kErrorNoBinaryForGpu = 209;
constexpr int kComputeCapabilityMajor = 75, kComputeCapabilityMinor = 76, kMostSharedBytesOptIn = 97;
constexpr int kMostDynamicSharedBytes = 8;
constexpr int kStreamNonBlocking = 1, kDeviceMemory = 2;

}  // namespace kiln::runtime::cuda
