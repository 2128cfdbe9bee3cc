#include "lib/link/lld_run.h"

#include <lld/Common/Driver.h>

#include <mutex>

#include "lib/link/capture.h"
#include "lib/support/error.h"

LLD_HAS_DRIVER(coff)
LLD_HAS_DRIVER(elf)

namespace kiln {
namespace {

void runLld(const std::vector<std::string>& arguments) {
  std::vector<const char*> argv;
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  std::string log;
  llvm::raw_string_ostream stream(log);
  static std::mutex lldHasGlobalState;
  const std::scoped_lock lock(lldHasGlobalState);
  if (lld::lldMain(argv, stream, stream, {{lld::Gnu, &lld::elf::link}, {lld::WinLink, &lld::coff::link}})
          .retCode != 0)
    bug("linking failed: {}", log);
}

}  // namespace

std::string LldRun::link(std::vector<std::string> arguments, const std::string& outputFlag,
                         const std::string& outputName) const {
  const TemporaryFolder apartFromTheInputs;
  const std::string pipe = apartFromTheInputs.file(outputName);
  arguments.push_back(outputFlag + pipe);
  arguments.insert(arguments.end(), inputs_.begin(), inputs_.end());
  return captureOutput(pipe, [&] { runLld(arguments); });
}

}  // namespace kiln
