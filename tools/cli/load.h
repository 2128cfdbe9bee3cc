#pragma once

#include "lib/module/module.h"
#include "tools/cli/commands.h"

namespace kiln::cli {

inline Module load(const ModuleArguments& arguments) {
  return Module(arguments.path,
                {.threads = arguments.threads, .device = arguments.device, .platform = arguments.platform});
}

}  // namespace kiln::cli
