// The table of backends.
#include "lib/driver/backends.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/opencl/opencl_backend.h"
#include "lib/support/error.h"

namespace kiln {

std::unique_ptr<Backend> makeBackend(const CompileOptions& options) {
  const Target target = makeTarget(options.target, options.arch, options.precision, options.typicalThreads);
  const KernelCache cache(options.cacheDir);
  switch (target.device) {
    case Device::Cpu: return makeCpuBackend(target, cache);
    case Device::Cuda: return makeCudaBackend(target, cache);
    case Device::OpenCl: return makeOpenClBackend(target);
  }
  bug("target {} has no backend", target.name);
}

}  // namespace kiln
