// kiln compile
#include <filesystem>

#include "lib/driver/compiler.h"
#include "lib/support/error.h"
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
  const Plan plan = compileFile(arguments.model, toOptions(arguments.flags), output);
  fmt::print(stderr, "wrote {} ({}, {} kernels)\n", output,
             displayBytes(static_cast<int64_t>(fs::file_size(output, ignored))), plan.operations.size());
  return kSuccess;
}

}  // namespace kiln::cli
