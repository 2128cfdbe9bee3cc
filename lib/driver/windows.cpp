#include "lib/driver/windows.h"

#include "lib/support/error.h"
#include "passes/graph/slide_windows.h"

namespace kiln {
namespace {

Model importOneSample(const std::string& path, ImportOptions options) {
  Model model = importModel(path, options);
  if (model.graph.params.size() != 1 || model.graph.params[0]->rank() == 0) return model;
  const Value& input = *model.graph.params[0];
  const Shape oneSample = withDim(input.shape(), 0, 1);
  if (input.shape()[0].isConst() || !isStatic(oneSample)) return model;
  options.inputShapes[input.name] = toInts(oneSample);
  return importModel(path, options);
}

}  // namespace

Model importNetwork(const std::string& path, const CompileOptions& options) {
  return options.windows ? importOneSample(path, options.import) : importModel(path, options.import);
}

void applyWindows(Graph& network, const CompileOptions& options) {
  if (!options.windows) return;
  if (options.target == "cortex-m7")
    fail("--window takes a volume of any size, and firmware needs fixed shapes; leave it out");
  std::vector<Graph> others;
  for (const std::string& path : options.windows->ensemble)
    others.push_back(importNetwork(path, options).graph);
  slideWindows(network, others, *options.windows);
}

}  // namespace kiln
