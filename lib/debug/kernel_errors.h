// Finds how much error each kernel of a module adds.
//
// The module runs once, unchanged, while its kernels' results are copied out. The reference evaluator then
// runs the graph as it was imported. Whenever it reaches a tensor that a kernel made, the two are compared,
// and it carries on with the kernel's. So each figure is one kernel's own, whatever went wrong before it, and
// covers the passes that shaped the kernel and its weights too.
#pragma once

#include <optional>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"

namespace kiln {

/// An element of a kernel's result.
struct WrongElement {
  Ints index;
  double actual = 0, expected = 0;
};

struct KernelError {
  int kernel = 0;      ///< Into Plan::kernels.
  std::string tensor;  ///< The ONNX name of its result.
  DType dtype = DType::F32;
  /// Whether it quantizes. Its error then leaves out the ties that it rounded the other way.
  bool quantizes = false;
  double error = 0;
  WrongElement worst;
  /// The first NaN or infinity where the reference has none.
  std::optional<WrongElement> firstNonFinite;
  /// Kernels that feed this one through an image or a tensor with no ONNX name. Their errors count here.
  std::vector<int> unseen;
  /// What the module computed, in row-major order.
  Tensor actual;
};

/// In the order in which the kernels ran, with an entry for each result and each trip of a loop.
std::vector<KernelError> measureKernels(const Graph& imported, const Compilation& compiled, Module& module,
                                        const std::vector<Tensor>& inputs);

}  // namespace kiln
