#include "lib/debug/verifier.h"

#include <algorithm>
#include <cmath>

#include "lib/debug/onnx_case.h"
#include "lib/reference/evaluator.h"

namespace kiln {
namespace {

double toleranceOf(DType dtype) {
  if (!isNarrowFloat(dtype)) return errorBoundOf(Precision::Fp32);
  return errorBoundOf(dtype == DType::F16 ? Precision::Fp16 : Precision::Bf16);
}

double loosestTolerance(const Graph& graph) {
  double tolerance = toleranceOf(DType::F32);
  for (const auto& node : graph.nodes) {
    for (const Graph& region : node->regions) tolerance = std::max(tolerance, loosestTolerance(region));
    for (const auto& output : node->outputs) {
      // A weight that is merely stored narrow rounds nothing.
      if (!node->is("constant")) tolerance = std::max(tolerance, toleranceOf(output->dtype()));
    }
  }
  return tolerance;
}

bool sameIntegers(const Tensor& actual, const Tensor& expected) {
  return isFloat(expected.dtype()) ? relativeError(actual, expected) == 0
                                   : actual.toInts() == expected.toInts();
}

OutputError compare(const std::string& name, const Tensor& actual, const Tensor& expected, double tolerance) {
  OutputError result{name, actual.shape(), expected.shape(), INFINITY};
  for (int64_t i = 0; i < actual.size(); ++i) result.nonFinite += std::isfinite(actual.getDouble(i)) ? 0 : 1;
  if (actual.shape() != expected.shape()) return result;
  result.error = relativeError(actual, expected);
  result.passes = isFloat(actual.dtype()) ? result.error <= tolerance : sameIntegers(actual, expected);
  return result;
}

// Every kernel is right on its own inputs, so the distance from the reference shows how far ties move this
// model. Expected outputs from another engine may be about as far, and no further.
void excuseTies(Verdict& verdict, const std::vector<Tensor>& actual, const std::vector<Tensor>& reference) {
  constexpr double kSpread = 3;
  for (size_t i = 0; i < actual.size(); ++i) {
    OutputError& output = verdict.outputs[i];
    const bool measured = std::ranges::any_of(
        verdict.kernels, [&](const KernelError& kernel) { return kernel.actual == actual[i]; });
    if (output.passes || !measured || !std::isfinite(output.error) ||
        actual[i].shape() != reference[i].shape())
      continue;
    output.passes = output.differsByTies = output.error <= kSpread * relativeError(actual[i], reference[i]);
  }
}

}  // namespace

bool Verdict::passes() const { return std::ranges::all_of(outputs, &OutputError::passes); }

double Verdict::allowedOf(const KernelError& kernel) const {
  // For the ties within a kernel, which cannot be seen. One step everywhere is ten times as much.
  constexpr double kHiddenTies = 1e-3;
  if (kernel.quantizes) return std::max(tolerance, kHiddenTies);
  return isFloat(kernel.dtype) ? tolerance : 0;
}

const KernelError* Verdict::firstWrong() const {
  const auto found = std::ranges::find_if(
      kernels, [&](const KernelError& kernel) { return kernel.error > allowedOf(kernel); });
  return found == kernels.end() ? nullptr : &*found;
}

double defaultTolerance(const Graph& imported, const Compilation& compiled) {
  const Precision used = precisionUsedBy(compiled.plan, compiled.variant().target);
  return std::max(errorBoundOf(used), loosestTolerance(imported));
}

Verdict Verifier::check(const DataSet& data, bool alwaysMeasureKernels) const {
  const std::vector<Tensor> actual = module.run(data.inputs);
  const std::vector<Tensor> expected =
      data.expected.empty() ? evaluate(imported, data.inputs) : data.expected;
  Verdict verdict{tolerance};
  for (size_t i = 0; i < actual.size(); ++i)
    verdict.outputs.push_back(compare(module.info().outputs[i].name, actual[i], expected[i], tolerance));
  if (alwaysMeasureKernels || !verdict.passes())
    verdict.kernels = measureKernels(imported, compiled, module, data.inputs);
  if (!verdict.passes() && verdict.firstWrong() == nullptr &&
      std::ranges::any_of(verdict.kernels, &KernelError::quantizes))
    excuseTies(verdict, actual, data.expected.empty() ? expected : evaluate(imported, data.inputs));
  return verdict;
}

void Verifier::saveFirstWrong(const Verdict& verdict, const DataSet& data, const std::string& modelPath,
                              std::map<std::string, Tensor> constants, const std::string& folder) const {
  std::map<std::string, Tensor> known = std::move(constants);
  for (size_t i = 0; i < data.inputs.size(); ++i) known[imported.params[i]->name] = data.inputs[i];
  const KernelError* wrong = verdict.firstWrong();
  for (const KernelError& kernel : std::span(verdict.kernels.data(), wrong))
    known[kernel.tensor] = kernel.actual;
  known.erase("");
  saveOnnxCase(modelPath, known, wrong->tensor, wrong->dtype, folder);
}

}  // namespace kiln
