// What CUDA and OpenCL share: every schedule. They differ only in how they compile.
#pragma once

#include <memory>

#include "lib/kernel/backend.h"

namespace kiln::gpu {

class GpuBackend : public Backend {
 public:
  explicit GpuBackend(Target target);

  const std::vector<const Implementation*>& implementations() const override { return strategies_; }
  void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const MapBody& body) const override;
  void emitRows(Kernel& kernel) const override;
  double copySeconds(double bytes) const override;

 private:
  std::vector<std::unique_ptr<Implementation>> owned_;
  std::vector<const Implementation*> strategies_;
};

}  // namespace kiln::gpu
