// NVIDIA's run-time compiler, loaded on first use. It needs no GPU and no driver.
#pragma once

#include <string>

namespace kiln::cuda {

struct Compiled {
  std::string cubin, ptx;
  std::string log;  ///< With each kernel's registers and spills.
};

/// Looks for NVRTC at $KILN_NVRTC (the library or its folder), in nvidia/lib beside the program's folder, in
/// the CUDA Toolkit, and on the library path. `architecture` is 80 for sm_80.
Compiled compile(const std::string& source, int architecture);

}  // namespace kiln::cuda
