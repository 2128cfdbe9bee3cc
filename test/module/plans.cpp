#include "test/module/plans.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <cstdlib>

#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"

namespace kiln {

using Kind = Storage::Kind;

Plan addBiasPlan() {
  const Expr rows = makeSymbol("rows", {0, 100000}, 3);
  const Expr bytes = rows * kWidth * 4;
  const Tensor bias = Tensor::ofDoubles(DType::F32, {kWidth}, {0, 1, 2, 3, 4});
  const auto add = [&](int from, int to, int operation) {
    return step::Launch{0, {{from}, {1}, {to}}, {kWidth}, rows, kWidth * 4, operation};
  };
  return {.inputs = {{"x", DType::F32, {rows, kWidth}, 0}},
          .outputs = {{"y */\"\n", DType::F32, {rows, kWidth}, 2}},
          .storages = {{Kind::Input, "x", bytes},
                       {Kind::Constant, "bias", bias.byteSize(), bias},
                       {Kind::Output, "y", bytes},
                       {.kind = Kind::Temporary, .name = "half", .bytes = bytes, .slot = 0}},
          .functions = {{.name = "add_bias"}},
          .kernels = {{"first", "test.add", "", {"Add_0"}, 15, 120},
                      {"second", "test.add", "", {"Add_1"}, 15, 120}},
          .steps = {step::Guard{!eq(rows, 7), "{} rows of {} are unlucky", {rows, kWidth}}, step::Reserve{3},
                    add(0, 3, 0), step::Reserve{2}, add(3, 2, 1)},
          .slotCount = 1};
}

Tensor expectedSums(const Tensor& x, int timesBias) {
  Tensor y(DType::F32, x.shape());
  for (int64_t i = 0; i < x.size(); ++i) {
    float sum = x.as<float>()[i];
    for (int k = 0; k < timesBias; ++k) sum += static_cast<float>(i % kWidth);
    y.as<float>()[i] = sum;
  }
  return y;
}

Plan sequencePlan(const std::function<Expr(Expr, Expr)>& formula) {
  const Expr n = makeSymbol("n", {}, 4), i = makeSymbol("i", {}, 4), length = makeSymbol("length", {}, 4);
  const Steps body = {step::Assign{{length}, {i + 1}}, step::Reserve{1, true},
                      step::Launch{0, {{2}, {3}}, {formula(i, n)}, 1}, step::Copy{{1, i * 8}, {2}, 8},
                      step::Assign{{i}, {i + 1}}};
  return {.inputs = {{"n", DType::I64, {}, 0}},
          .outputs = {{"values", DType::I64, {length}, 1}},
          .storages = {{Kind::Input, "n", 8},
                       {Kind::Output, "values", length * 8},
                       {.kind = Kind::Temporary, .name = "value", .bytes = 8, .arenaOffset = 0},
                       {Kind::Faults, "faults", 4}},
          .functions = {{.name = "store_scalar"}},
          .kernels = {{"store", "test.store"}},
          .faults = {"thirteen came up"},
          .steps = {step::Read{n, {0}, DType::I64}, step::Assign{{i, length}, {0, 0}}, step::Reserve{1},
                    step::If{n < 0, {step::Assign{{n}, {0 - n}}}, {}}, step::While{i < n, body}},
          .arenaBytes = 8};
}

TestModule::TestModule(const Plan& plan, const ModuleOptions& options, const Target& target) {
  const std::string object =
      readFile(fmt::format("{}_{}.o", KILN_KERNELS, target.cpu.isX86() ? "x86_64" : "aarch64"));
  writeModule(plan, {{DeviceImage::Format::Object, 0, {0}, object}}, target, options, path);
}

Outcome shell(const std::string& command) {
  const TemporaryFolder folder;
  const int status = std::system(fmt::format("({}) >{} 2>&1", command, folder.file("log")).c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, readFile(folder.file("log"))};
}

}  // namespace kiln
