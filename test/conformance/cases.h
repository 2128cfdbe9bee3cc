// Test cases in ONNX's layout: a model, its inputs and the outputs that they must give.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/graph/graph.h"

namespace kiln::test {

struct OnnxCase {
  std::string name, modelPath;
  /// One for each data set. Followed by "input_0.pb", "output_0.pb" and so on.
  std::vector<std::string> dataPrefixes;
  /// Holds floats to Kiln's bound for one layer, in place of ONNX's tolerance for each element.
  bool usesLayerBound = false;
};

/// The cases in the folders under `folder`, and its "light" models, which are bare files. Sorted by name.
std::vector<OnnxCase> findCases(const std::string& folder);

using Runner = std::function<std::vector<Tensor>(Model, const std::vector<Tensor>& inputs)>;

enum class Verdict : uint8_t { Passed, Refused, Wrong, Crashed };
struct Outcome {
  Verdict verdict;
  std::string message;
};

/// Runs in a child process, so that a crash has a name. Where the importer asks for `--const`, it is given.
Outcome runCase(const OnnxCase& test, const Runner& runner);

}  // namespace kiln::test
