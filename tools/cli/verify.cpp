// kiln verify
#include <cmath>
#include <filesystem>

#include "lib/driver/compiler.h"
#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/module/tensor_files.h"
#include "lib/reference/evaluator.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/display.h"

namespace kiln::cli {
namespace {

std::vector<Tensor> readNumbered(const std::string& stem, size_t count) {
  std::vector<Tensor> tensors;
  while (tensors.size() < count)
    tensors.push_back(readTensorFile(fmt::format("{}_{}.pb", stem, tensors.size())));
  return tensors;
}

bool verifyOne(const std::string& path, const CompileOptions& options) {
  const bool isCase = std::filesystem::is_directory(path);
  const TemporaryFolder folder;
  compileFile(isCase ? path + "/model.onnx" : path, options, folder.file("model.so"));
  Module module(folder.file("model.so"));
  const ModuleInfo& info = module.info();
  const std::vector<Tensor> inputs = isCase
                                         ? readNumbered(path + "/test_data_set_0/input", info.inputs.size())
                                         : completeInputs(info.inputs, GivenInputs(info.inputs.size()));
  const std::vector<Tensor> expected =
      isCase ? readNumbered(path + "/test_data_set_0/output", info.outputs.size())
             : evaluate(importModel(path, options.import).graph, inputs);
  const std::vector<Tensor> actual = module.run(inputs);

  const double bound = options.precision == "fp32" ? 1e-4 : options.precision == "bf16" ? 5e-2 : 1e-2;
  bool passes = true;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error =
        actual[i].shape() == expected[i].shape() ? relativeError(actual[i], expected[i]) : INFINITY;
    const bool right = error <= (isFloat(actual[i].dtype()) ? bound : 0);
    fmt::print("{} {}: output {} has error {:.2g}\n", right ? "ok  " : "FAIL", path,
               displayName(info.outputs[i].name), error);
    passes = passes && right;
  }
  return passes;
}

}  // namespace

int verify(const VerifyArguments& arguments) {
  bool passes = true;
  for (const std::string& path : arguments.models)
    passes = verifyOne(path, toOptions(arguments.flags)) && passes;
  return passes ? kSuccess : kBadInput;
}

}  // namespace kiln::cli
