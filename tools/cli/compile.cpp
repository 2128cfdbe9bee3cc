// kiln compile
#include <filesystem>

#include "lib/driver/compiler.h"
#include "lib/support/error.h"
#include "lib/tune/workload.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/display.h"

namespace kiln::cli {

int compile(const CompileArguments& arguments) {
  namespace fs = std::filesystem;
  CompileOptions options = toOptions(arguments.flags);
  if (arguments.listPasses) {
    for (const std::string& name : passNames(options)) fmt::print("{}\n", name);
    return kSuccess;
  }
  const std::string output =
      arguments.output.empty() ? fs::path(arguments.model).stem().string() + ".so" : arguments.output;
  std::error_code ignored;
  if (fs::equivalent(arguments.model, output, ignored))
    fail("'{}' is the model itself; give -o another name", output);
  std::optional<tune::RecordedChoices> records;
  if (!arguments.records.empty()) {
    records.emplace(arguments.records, arguments.requireRecords, options,
                    [](const std::string& message) { fmt::print(stderr, "warning: {}\n", message); });
  }

  Compilation compilation(options, {arguments.printBefore, arguments.printAfter, arguments.stopAfter,
                                    arguments.timePasses, arguments.profile});
  compilation.load(arguments.model);
  compilation.runPasses();
  if (!arguments.stopAfter.empty()) return kSuccess;
  compilation.lower();
  compilation.write(output);
  if (records)
    fmt::print(stderr, "tuning records cover {} of {} workloads\n", records->covered(), records->workloads());
  fmt::print(stderr, "wrote {} ({}, {} kernels)\n", output,
             displayBytes(static_cast<int64_t>(fs::file_size(output, ignored))),
             compilation.plan.operations.size());
  return kSuccess;
}

}  // namespace kiln::cli
