// Writes a module: the runtime and the CPU kernels linked as a shared library, followed by the payload.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lib/kernel/device_code.h"
#include "lib/kernel/plan.h"
#include "lib/target/target.h"

namespace kiln {

struct ModuleOptions {
  /// Made an identifier, this starts the names in the header and a second name of the entry point, so that
  /// several modules link into one program.
  std::string name = "model";
  /// How the module was built, for `kiln inspect`. A key may repeat.
  std::vector<std::pair<std::string, std::string>> buildOptions;
  bool writeHeader = true;
};

/// The header goes beside the module, with the extension ".h". The bytes do not depend on `path`.
void writeModule(const Plan& plan, const DeviceCode& code, const Target& target, const ModuleOptions& options,
                 const std::string& path);

}  // namespace kiln
