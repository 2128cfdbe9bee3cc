// kiln run
#include <algorithm>

#include "lib/module/inputs.h"
#include "lib/module/integrity.h"
#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/file_formats.h"
#include "lib/support/protected_files.h"
#include "lib/support/text.h"
#include "tools/cli/display.h"
#include "tools/cli/load.h"
#include "tools/cli/status_line.h"

namespace kiln::cli {
namespace {

std::string elementText(const Tensor& tensor, int64_t i) {
  if (isFloat(tensor.dtype())) return fmt::format("{:.6g}", tensor.getDouble(i));
  return tensor.dtype() == DType::U64 ? std::to_string(tensor.as<uint64_t>()[i])
                                      : std::to_string(tensor.getInt(i));
}

Row summarise(const NamedTensor& output) {
  constexpr int64_t kShown = 6;
  const Tensor& tensor = output.tensor;
  std::vector<std::string> first;
  for (int64_t i = 0; i < std::min(tensor.size(), kShown); ++i) first.push_back(elementText(tensor, i));
  if (tensor.size() > kShown) first.emplace_back("...");
  return {displayName(output.name), fmt::format("{}[{}]", nameOf(tensor.dtype()), join(tensor.shape(), ", ")),
          join(first, " ")};
}

void checkOutputName(const std::string& path, const std::vector<PortInfo>& outputs) {
  requireReplaceable(path);
  if (hasExtension(path, ".npy") && outputs.size() != 1)
    fail("'{}' can hold one array, and the model has {} outputs; end the name in .npz", path, outputs.size());
  requireHonestName(path, "outputs", {".npz", ".npy"});
}

std::vector<Tensor> runWithBar(Module& module, std::vector<Tensor> inputs) {
  constexpr int kWidth = 40;
  Inference inference(module, std::move(inputs));
  StatusLine status;
  inference.run([&](double fraction) {
    const std::string bar(static_cast<size_t>(fraction * kWidth), '#');
    status.set(fmt::format("[{:<{}}] {}%", bar, kWidth, static_cast<int>(fraction * 100)));
  });
  return inference.outputs();
}

}  // namespace

int run(const RunArguments& arguments) {
  verifyChecksums(arguments.module.path);
  Module module = load(arguments.module);
  const ModuleInfo& info = module.info();
  const GivenInputs given = readInputs(info.inputs, arguments.module.inputs);
  checkOutputName(arguments.output, info.outputs);
  const std::vector<Tensor> results = withContext(
      arguments.module.path, [&] { return runWithBar(module, requireInputs(info.inputs, given)); });

  std::vector<NamedTensor> outputs;
  std::vector<Row> rows;
  for (size_t i = 0; i < results.size(); ++i) {
    outputs.push_back({info.outputs[i].name, results[i]});
    rows.push_back(summarise(outputs.back()));
  }
  if (hasExtension(arguments.output, ".npy")) {
    writeNpy(arguments.output, results[0]);
  } else if (!arguments.output.empty()) {
    writeNpz(arguments.output, outputs);
  }
  printTable(rows, "lll");
  return kSuccess;
}

}  // namespace kiln::cli
