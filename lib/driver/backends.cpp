// The table of backends.
#include "lib/driver/backends.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/opencl/opencl_backend.h"
#include "lib/support/error.h"

namespace kiln {

Target targetOf(const CompileOptions& options) {
  Target target =
      makeTarget(options.target, options.arch, options.precision, options.typicalThreads, options.os);
  if (const auto part = options.family ? familyIn(target.gpu, *options.family) : std::nullopt)
    target.gpu = *part;
  return target;
}

std::unique_ptr<Backend> makeBackend(const CompileOptions& options) {
  const Target target = targetOf(options);
  const KernelCache cache(options.cacheDir);
  switch (target.device) {
    case Device::Cpu: return makeCpuBackend(target, cache);
    case Device::Cuda: return makeCudaBackend(target, cache);
    case Device::OpenCl: return makeOpenClBackend(target);
  }
  bug("target {} has no backend", target.name);
}

}  // namespace kiln
