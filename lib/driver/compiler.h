// From a model to a module.
#pragma once

#include <memory>

#include "lib/driver/pipeline.h"
#include "passes/plan/passes.h"

namespace kiln {

class DumpFolder;

/// Writes the module and its header, and returns the plan that the module runs.
Plan compile(Model model, const CompileOptions& options, const std::string& modulePath);

/// "import", then the passes that `options` run. A pass's second run is called "simplify.2", and so on.
std::vector<std::string> passNames(const CompileOptions& options);

/// What to show of a compile while it runs. Passes go by their `passNames`.
struct Tracing {
  std::vector<std::string> printBefore, printAfter;  ///< Or "all".
  std::string stopAfter;
  bool timeSteps = false;
  std::string profile;                                    ///< A file of kernel times for the report.
  std::function<void(const std::string& step)> announce;  ///< If set, is called as each step starts.
};

/// One compile, a step at a time: `load` or `start`, then the others in the order of their declaration.
class Compilation {
 public:
  explicit Compilation(CompileOptions options, Tracing tracing = {});
  ~Compilation();

  /// Reads an ONNX file, or a dumped graph (.txt), which goes on from the pass that it was dumped after.
  void load(const std::string& path);
  void start(Model imported);
  void runPasses();
  void lower();
  /// The last two steps at once, for a module of one variant.
  void write(const std::string& modulePath);
  /// `suffix` ends the kernels' symbols, to keep them apart from those of the module's other variants.
  void generateCode(const std::string& suffix = "");
  /// Returns the metadata. `variants` starts with this compile's own.
  std::string link(OutputFiles& files, const std::vector<ModuleVariant>& variants,
                   const std::string& modulePath);

  ModuleVariant variant() const { return {plan, code_, backend_->target}; }

  Model model;
  Plan plan;
  std::vector<KernelSite> sites;

 private:
  void step(const std::string& name, const std::function<void()>& action);
  void finishPass();
  void print(const char* when, const std::string& pass, const std::string& lastPass) const;

  const CompileOptions options_;
  const Tracing tracing_;
  const std::unique_ptr<Backend> backend_;
  const std::vector<Pass> passes_;
  const std::vector<std::string> names_;
  std::unique_ptr<DumpFolder> dump_;
  size_t passesDone_ = 0;
  DeviceCode code_;
};

}  // namespace kiln
