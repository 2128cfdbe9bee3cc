// Runs a compiled model, compares its outputs with the right ones, and finds the kernel to blame.
#pragma once

#include "lib/debug/data_sets.h"
#include "lib/debug/kernel_errors.h"

namespace kiln {

struct OutputError {
  std::string name;
  Ints shape, expectedShape;
  double error = 0;       ///< See relativeError. Infinite if the shapes differ.
  int64_t nonFinite = 0;  ///< NaNs and infinities, whether or not they are expected.
  bool passes = false;
  /// It passes only because a quantized model magnifies the ties that its kernels rounded the other way.
  bool differsByTies = false;
};

struct Verdict {
  double tolerance = 0;
  std::vector<OutputError> outputs;
  std::vector<KernelError> kernels;  ///< Measured after a mismatch, or on request.

  bool passes() const;
  double allowedOf(const KernelError& kernel) const;
  /// The first kernel whose own error is past the tolerance, or null.
  const KernelError* firstWrong() const;
};

/// The error allowed of a whole model, by the narrowest floats that it or its kernels compute in.
double defaultTolerance(const Graph& imported, const Compilation& compiled);

struct Verifier {
  const Graph& imported;
  const Compilation& compiled;
  Module& module;
  double tolerance;

  Verdict check(const DataSet& data, bool alwaysMeasureKernels = false) const;
  /// Saves the first wrong kernel's ONNX nodes, with the inputs that it met, as a test folder.
  void saveFirstWrong(const Verdict& verdict, const DataSet& data, const std::string& modelPath,
                      std::map<std::string, Tensor> constants, const std::string& folder) const;
};

}  // namespace kiln
