// One CUDA GPU, as all of a module's contexts see it: the driver, the primary context, the plan for
// its architecture, and that plan's kernels and weights.
#pragma once

#include "lib/runtime/cuda_driver.h"
#include "lib/runtime/error.h"
#include "lib/runtime/format.h"

namespace kiln::runtime::cuda {

class Gpu : public Driver {
 public:
  using Key = int;  ///< The device's ordinal.

  Gpu() : Driver{} {}
  ~Gpu();
  bool open(int ordinal, Error& error);

  /// Records a failed call, as "cannot <action>: <the driver's words>".
  bool check(int result, const char* action, Error& error) const;
  bool enter(Error& error) const {
    return check(cuCtxPushCurrent(context_), "enter the CUDA context", error);
  }
  void leave() const;

  Handle context() const { return context_; }
  const format::Header& plan() const { return *plan_; }
  Handle kernel(int64_t index) const { return kernels_[index]; }
  /// Where one of the plan's storages of weights lies.
  Address weights(int64_t storage) const { return weights_ + weightOffsets_[storage]; }

 private:
  bool loadDriver(Error& error);
  bool loadKernels(Error& error);
  /// Those of the same format and architecture as `first`, which is `loaded` already.
  bool loadImagesLike(const format::Image& first, Handle loaded, Error& error);
  bool uploadWeights(Error& error);
  int attribute(int which) const;

  int version_ = 0, device_ = 0;
  Handle context_ = nullptr;
  const format::Header* plan_ = nullptr;
  Array<Handle> modules_, kernels_;
  Address weights_ = 0;
  Array<int64_t> weightOffsets_;
};

}  // namespace kiln::runtime::cuda
