// NVIDIA's run-time compiler, loaded on first use. It needs no GPU and no driver.
#pragma once

#include <string>

#include "lib/cache/kernel_cache.h"

namespace kiln::cuda {

struct Compiled {
  std::string cubin, ptx;
  std::string log;  ///< With each kernel's registers and spills.
};

/// 12090 for NVRTC 12.9.
int nvrtcVersion();
bool canCompileFor(int architecture);

/// How readily ptxas spends registers on starting instructions early.
enum class Registers : uint8_t { Eager, Frugal };

/// Looks for NVRTC 13 or 12 at $KILN_NVRTC (the library or its folder), where tools/bootstrap or pip has put
/// it near the program, in the CUDA Toolkit, and on the library path. `architecture` is 80 for sm_80.
Compiled compile(const std::string& source, int architecture, Registers registers, const KernelCache& cache);

}  // namespace kiln::cuda
