#include "lib/driver/windows.h"

#include "lib/support/error.h"
#include "passes/graph/windows/slide_windows.h"

namespace kiln {
namespace {

Model importOneSample(const std::string& path, ImportOptions options) {
  Model model = importModel(path, options);
  bool isChanged = false;
  for (const auto& input : model.graph.params) {
    if (input->rank() == 0 || input->shape()[0].isConst()) continue;
    const Shape oneSample = withDim(input->shape(), 0, 1);
    if (!isStatic(oneSample)) continue;
    options.inputShapes[input->name] = toInts(oneSample);
    isChanged = true;
  }
  return isChanged ? importModel(path, options) : std::move(model);
}

}  // namespace

Model importNetwork(const std::string& path, const CompileOptions& options) {
  if (!options.windows) return importModel(path, options.import);
  Model model = importOneSample(path, options.import);
  if (options.windows->scan && model.outputNames.size() == 1) model.outputNames = {"labels"};
  return model;
}

void applyWindows(Graph& network, const CompileOptions& options) {
  if (!options.windows) return;
  if (options.target == "cortex-m7")
    fail("--window takes a volume of any size, and firmware needs fixed shapes; leave it out");
  std::vector<Graph> others;
  for (const std::string& path : options.windows->ensemble)
    others.push_back(importNetwork(path, options).graph);
  slideWindows(network, std::move(others), *options.windows);
}

}  // namespace kiln
