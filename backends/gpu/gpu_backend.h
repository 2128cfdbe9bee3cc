// What CUDA and OpenCL share: every schedule. They differ only in how they compile.
#pragma once

#include "lib/kernel/backend.h"

namespace kiln::gpu {

class GpuBackend : public Backend {
 public:
  GpuBackend(Target target, const DeviceTraits& traits);

  std::vector<Pass> passes() const override;
  void finishPlan(Plan& plan) const override;
  void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const MapBody& body) const override;
  void emitRows(Kernel& kernel) const override;
  double copySeconds(double bytes) const override;
};

}  // namespace kiln::gpu
