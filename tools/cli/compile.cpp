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
  const std::string output =
      arguments.output.empty() ? fs::path(arguments.model).stem().string() + ".so" : arguments.output;
  std::error_code ignored;
  if (fs::equivalent(arguments.model, output, ignored))
    fail("'{}' is the model itself; give -o another name", output);
  CompileOptions options = toOptions(arguments.flags);
  std::optional<tune::RecordedChoices> records;
  if (!arguments.records.empty()) {
    records.emplace(arguments.records, arguments.requireRecords, options, [](const std::string& message) {
      std::fprintf(stderr, "warning: %s\n", message.c_str());
    });
  }
  const Plan plan = compileFile(arguments.model, options, output);
  if (records)
    std::fputs(
        fmt::format("tuning records cover {} of {} workloads\n", records->covered(), records->workloads())
            .c_str(),
        stderr);
  fmt::print(stderr, "wrote {} ({}, {} kernels)\n", output,
             displayBytes(static_cast<int64_t>(fs::file_size(output, ignored))), plan.operations.size());
  return kSuccess;
}

}  // namespace kiln::cli
