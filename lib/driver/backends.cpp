// The table of backends.
#include "lib/driver/backends.h"

#include "backends/cpu/cpu_backend.h"
#include "lib/support/error.h"

namespace kiln {

std::unique_ptr<Backend> makeBackend(const CompileOptions& options) {
  const Target target = makeTarget(options.target, options.arch, options.precision);
  switch (target.device) {
    case Device::Cpu: return makeCpuBackend(target);
    default: fail("this build of Kiln has no backend for target {}", target.name);
  }
}

}  // namespace kiln
