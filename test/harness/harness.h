// Builds a graph, compiles it, runs the module and compares it with the reference evaluator.
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "lib/driver/options.h"
#include "lib/graph/ops.h"

namespace kiln::test {

constexpr double kLayerBound = 1e-5;
constexpr double kModelBound = 1e-4;

/// A model under construction, with seeded data for its inputs and weights.
class Case {
 public:
  explicit Case(uint64_t seed = 0) : seed_(seed * 1000) {}

  /// A symbolic size that is `value` when the case runs.
  Expr symbol(const std::string& name, int64_t value, int64_t most = INT32_MAX);
  Val input(const Shape& shape, DType dtype = DType::F32);
  Val input(Tensor data);
  Val weight(const Ints& shape, DType dtype = DType::F32);
  void output(Val value);

  /// The outputs of the compiled module, under QEMU if need be. Leaves the names of its kernels'
  /// implementations in `impls`.
  std::vector<Tensor> run(CompileOptions options = {});
  /// Floats must be within `bound` of the reference, and all else equal to it.
  testing::AssertionResult matches(const CompileOptions& options = {}, double bound = kLayerBound);
  /// How many kernels of the last compile have `part` in their implementation's name.
  int kernelsUsing(std::string_view part) const;

  Model model;
  GraphBuilder g{model.graph};
  std::vector<Tensor> inputs;
  std::vector<std::string> impls;

 private:
  uint64_t seed_;
  std::unordered_map<Expr, int64_t> sizes_;
};

CompileOptions forcing(const std::string& impl, const std::string& target = "cpu");

struct ConvForm {
  Ints strides, dilations, padsBefore, padsAfter;  ///< Empty: 1, 1, half the kernel, and as before.
  int64_t groups = 1;
};
/// A conv whose window follows from the weight's shape.
Val convolve(Val x, Val weight, ConvForm form = {});

}  // namespace kiln::test
