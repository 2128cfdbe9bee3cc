#include "lib/driver/compiler.h"

#include <filesystem>

#include "lib/driver/backends.h"
#include "lib/driver/pipeline.h"
#include "lib/graph/text.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"
#include "passes/plan/passes.h"

namespace kiln {
namespace {

DumpFile dumperFor(const std::string& folder) {
  if (folder.empty()) return {};
  std::error_code error;
  std::filesystem::create_directories(folder + "/kernels", error);
  if (error) fail("cannot create '{}': {}", folder, error.message());
  return [folder](const std::string& name, std::string_view text) { writeFile(folder + "/" + name, text); };
}

}  // namespace

Plan compile(Model model, const CompileOptions& options, const std::string& modulePath) {
  const std::unique_ptr<Backend> backend = makeBackend(options);
  const DumpFile dump = dumperFor(options.dumpDir);
  int number = 0;
  const auto finishStep = [&](const std::string& name) {
    if (dump) dump(fmt::format("{:02}-{}.txt", number++, name), toString(model.graph));
    if (options.verifyEach) verify(model.graph);
  };

  finishStep("import");
  for (const Pass& pass : pipeline(*backend, options)) {
    pass.run(model.graph);
    finishStep(pass.name);
  }

  Plan plan = lowerToPlan(model, *backend);
  assignImages(plan, backend->target);
  planMemory(plan);
  verify(plan);
  DumpFile dumpKernel;
  if (dump) {
    dump(fmt::format("{:02}-plan.txt", number), toString(plan));
    dumpKernel = [&](const std::string& name, std::string_view text) { dump("kernels/" + name, text); };
    for (const Function& kernel : plan.kernels) dumpKernel(kernel.name + ".loop", toString(kernel));
  }

  writeModule(plan, backend->compile(plan.kernels, dumpKernel), backend->target, options.module, modulePath);
  return plan;
}

Plan compileFile(const std::string& modelPath, const CompileOptions& options, const std::string& modulePath) {
  pipeline(*makeBackend(options), options);  // A mistyped flag is reported before a large model is read.
  return compile(importModel(modelPath, options.import), options, modulePath);
}

}  // namespace kiln
