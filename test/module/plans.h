// Hand-built plans over the kernels in kernels.c.
#pragma once

#include "lib/kernel/plan.h"
#include "lib/link/module_writer.h"
#include "lib/support/temporary_folder.h"

namespace kiln {

constexpr int64_t kWidth = 5;

/// y = x + 2 * bias for x of shape [rows, kWidth], through a temporary (storage 3). Seven rows are refused.
Plan addBiasPlan();
Tensor expectedSums(const Tensor& x, int timesBias = 2);

/// Reads the scalar n, and returns `formula(0, n)`, `formula(1, n)`... for n steps, in an output that grows.
Plan sequencePlan(const std::function<Expr(Expr i, Expr n)>& formula);

/// A plan written as a module, in a folder of its own.
struct TestModule {
  explicit TestModule(const Plan& plan, const ModuleOptions& options = {},
                      const Target& target = makeTarget("cpu"));

  TemporaryFolder folder;
  std::string path = folder.file("model.so");
};

/// What a shell command wrote to both streams, and its exit status.
struct Outcome {
  int status;
  std::string text;
};
Outcome shell(const std::string& command);

}  // namespace kiln
