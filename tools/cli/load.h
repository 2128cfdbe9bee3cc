#pragma once

#include "lib/module/module.h"
#include "tools/cli/commands.h"

namespace kiln::cli {

/// For a module that has passed `verifyChecksums`, which runs none of its code.
inline Module load(const ModuleArguments& arguments) {
  return Module(arguments.path, {.threads = arguments.threads,
                                 .device = arguments.device,
                                 .platform = arguments.platform,
                                 .skip_checksums = 1});
}

}  // namespace kiln::cli
