// A loaded module with one context, for Kiln's own commands and tests.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kiln/module.h"
#include "lib/module/module_info.h"

namespace kiln {

class Module {
 public:
  /// `options.size` need not be set.
  explicit Module(const std::string& path, KilnOptions options = {});

  const ModuleInfo& info() const { return info_; }
  const KilnApi& api() const { return *api_; }
  KilnContext* context() const { return context_.get(); }
  int64_t activationBytes() const { return api_->memory_bytes(context()); }

  /// Takes the inputs and returns the outputs, both in the model's order.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);
  /// For an observer: the bytes of one of the plan's storages, as U8.
  Tensor readStorage(int storage);
  /// Throws the context's last error, unless `status` is KILN_OK.
  void check(KilnStatus status) const;

 private:
  ModuleInfo info_;
  std::unique_ptr<void, int (*)(void*)> library_;
  const KilnApi* api_ = nullptr;
  std::unique_ptr<KilnContext, void (*)(KilnContext*)> context_{nullptr, nullptr};
};

/// Inputs and outputs bound to a module, to run any number of times. The outputs start poisoned, so that an
/// element which no kernel writes shows.
class Inference {
 public:
  Inference(Module& module, std::vector<Tensor> inputs);

  void run();
  /// Runs, and now and then calls `progress`, which must not throw, with the fraction done.
  void run(std::function<void(double)> progress);
  /// Runs, and returns the time of each of `info().kernels`.
  std::vector<KilnTiming> profile();
  /// Runs, and calls `observer` after each of `info().kernels`, with its number.
  void observe(const std::function<void(int)>& observer);
  /// The last run's. A later run may overwrite them.
  std::vector<Tensor> outputs() const;

 private:
  KilnStatus runWith(KilnRunOptions options);

  Module& module_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<DLTensor> inputViews_, outputViews_;
};

}  // namespace kiln
