#include "test/harness/harness.h"

#include <algorithm>

#include "lib/driver/compiler.h"
#include "lib/graph/text.h"
#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"
#include "lib/target/cpu_spec.h"
#include "test/harness/emulator.h"

namespace kiln::test {

Expr Case::symbol(const std::string& name, int64_t value, int64_t most) {
  const Expr symbol = makeSymbol(name, {0, most}, std::min<int64_t>(most, 32));
  sizes_[symbol] = value;
  return symbol;
}

Val Case::input(const Shape& shape, DType dtype) {
  Ints extents;
  for (const Expr dim : shape) extents.push_back(dim.isConst() ? dim.value() : sizes_.at(dim));
  inputs.push_back(seededTensor(dtype, extents, ++seed_));
  return g.param({dtype, shape}, fmt::format("x{}", inputs.size()));
}

Val Case::input(Tensor data) {
  const Val value = input(toShape(data.shape()), data.dtype());
  inputs.back() = std::move(data);
  return value;
}

Val Case::weight(const Ints& shape, DType dtype) { return g.constant(seededTensor(dtype, shape, ++seed_)); }

void Case::output(Val value) {
  model.graph.results.push_back(value.value());
  model.outputNames.push_back(fmt::format("y{}", model.outputNames.size()));
}

std::vector<Tensor> Case::run(CompileOptions options) {
  const TemporaryFolder folder;
  options.verifyEach = true;
  const CpuSpec cpu = makeTarget(options.target, options.arch).cpu;
  const bool isForeign = cpu.triple() != hostCpu().triple();
  const std::string path = folder.file(isForeign ? "model.a" : "case.so");
  const Plan plan = compile({clone(model.graph), model.outputNames}, options, path);
  impls.clear();
  for (const KernelSummary& operation : plan.kernels) impls.push_back(operation.impl);
  return isForeign ? emulate(plan, cpu, folder, inputs).outputs : Module(path).run(inputs);
}

testing::AssertionResult Case::matches(const CompileOptions& options, double bound) {
  const std::vector<Tensor> expected = evaluate(model.graph, inputs);
  const std::vector<Tensor> actual = run(options);
  for (size_t i = 0; i < actual.size(); ++i) {
    std::string fault;
    if (actual[i].shape() != expected[i].shape()) {
      fault = fmt::format("has shape [{}], not [{}]", join(actual[i].shape(), ", "),
                          join(expected[i].shape(), ", "));
    } else if (!isFloat(actual[i].dtype())) {
      if (actual[i] != expected[i]) fault = "differs";
    } else if (const double error = relativeError(actual[i], expected[i]); !(error <= bound)) {
      fault = fmt::format("has error {:.3g}", error);
    }
    if (fault.empty()) continue;
    return testing::AssertionFailure() << fmt::format("output {} {}, with kernels {}\n{}", i, fault,
                                                      join(impls, ", "), toString(model.graph));
  }
  return testing::AssertionSuccess();
}

int Case::kernelsUsing(std::string_view part) const {
  return static_cast<int>(std::ranges::count_if(
      impls, [&](const std::string& impl) { return impl.find(part) != std::string::npos; }));
}

CompileOptions forcing(const std::string& impl, const std::string& target) {
  return {.target = target, .selection = {.forced = {impl}}};
}

Val convolve(Val x, Val weight, ConvForm form) {
  Window window{toInts({weight.shape().begin() + 2, weight.shape().end()}), form.strides, form.dilations};
  window.strides.resize(window.rank(), 1);
  window.dilations.resize(window.rank(), 1);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t reach = (window.filter[axis] - 1) * window.dilations[axis];
    const int64_t before = form.padsBefore.empty() ? reach / 2 : form.padsBefore[axis];
    const int64_t after = form.padsAfter.empty() ? before : form.padsAfter[axis];
    window.pads.emplace_back(before);
    window.size.push_back((x.dim(axis + 2) + before + after - reach - 1) / window.strides[axis] + 1);
  }
  return ops::conv(x, weight, window, form.groups);
}

}  // namespace kiln::test
