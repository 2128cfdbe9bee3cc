// Everything that decides what a compile writes.
#pragma once

#include <string>
#include <vector>

#include "lib/link/module_writer.h"
#include "lib/onnx/importer.h"
#include "passes/graph/passes.h"
#include "passes/graph/windows/window_options.h"

namespace kiln {

struct CompileOptions {
  std::string target = "cpu";
  std::string arch;
  std::string os;
  std::string precision = "fp32";
  int typicalThreads = 0;  ///< 0: see makeTarget.
  ImportOptions import;
  /// 0: a generic kernel for each op. 1: rewrites and fusion. 2: schedules, but no Winograd. 3: everything.
  int level = 3;
  std::vector<std::string> disabledPasses;
  SelectionOptions selection;
  /// Stores Winograd's weights as the model has them, and transforms them when a context is created.
  bool plainWeights = false;
  ModuleOptions module;
  std::string dumpDir;
  /// Runs the graph's verifier after every pass.
  bool verifyEach = false;
  /// The folder of a KernelCache, or empty. It changes no byte of the result.
  std::string cacheDir;
  std::optional<WindowOptions> windows;
  /// For CUDA: the part of `arch` that this plan is for. Otherwise one plan serves it all.
  std::optional<GpuFamily> family;
};

}  // namespace kiln
