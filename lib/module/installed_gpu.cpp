#include "lib/module/installed_gpu.h"

#include <dlfcn.h>

#include "lib/runtime/cuda_driver.h"

namespace kiln {

int installedCudaArchitecture() {
  using namespace runtime::cuda;
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return 0;
  const auto start = reinterpret_cast<decltype(Driver::cuInit)>(dlsym(library, "cuInit"));
  const auto ask =
      reinterpret_cast<decltype(Driver::cuDeviceGetAttribute)>(dlsym(library, "cuDeviceGetAttribute"));
  int major = 0, minor = 0;
  const bool isKnown = start(0) == 0 && ask(&major, kComputeCapabilityMajor, 0) == 0 &&
                       ask(&minor, kComputeCapabilityMinor, 0) == 0;
  return isKnown ? major * 10 + minor : 0;
}

}  // namespace kiln
