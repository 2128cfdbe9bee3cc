// Writes a module: the runtime and the CPU kernels linked together, followed by the payload.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lib/kernel/device_code.h"
#include "lib/kernel/plan.h"
#include "lib/target/target.h"

namespace kiln {

class OutputFiles;

struct ModuleOptions {
  /// Made an identifier, this starts the names in the header and a second name of the entry point, so that
  /// several modules link into one program.
  std::string name = "model";
  /// How the module was built, for `kiln inspect`. A key may repeat.
  std::vector<std::pair<std::string, std::string>> buildOptions;
  bool writeHeader = true;
  /// Whether the weights go beside the module, with the extension ".weights".
  bool separateWeights = false;
  /// The most that firmware may need, in bytes; 0 for no limit.
  int64_t flashBudget = 0, ramBudget = 0;
  /// The name by which a program that links a shared module looks for it. With none, the name that it was
  /// linked by, or a DLL's own.
  std::string soname;
};

/// A model compiled for one target. A module may hold several, for the CPUs of one family, and then runs the
/// last that its CPU supports. No two have a kernel of the same name.
struct ModuleVariant {
  const Plan& plan;
  const DeviceCode& code;
  const Target& target;
};

/// Adds a module to `files`: a static library if `path` ends in ".a" or ".lib", and otherwise a shared one.
/// The header goes beside it, with the extension ".h", and so does a DLL's import library, with ".lib". A DLL
/// with no soname holds its file's name; no other bytes depend on `path`. Returns the first variant's
/// metadata.
std::string addModule(OutputFiles& files, const std::vector<ModuleVariant>& variants,
                      const ModuleOptions& options, const std::string& path);

/// The same for a module of one variant, with no other files to wait for.
void writeModule(const Plan& plan, const DeviceCode& code, const Target& target, const ModuleOptions& options,
                 const std::string& path);

}  // namespace kiln
