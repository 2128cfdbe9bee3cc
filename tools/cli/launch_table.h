#pragma once

#include "lib/module/module_info.h"

namespace kiln::cli {

/// Prints a GPU module's launches with their estimates; nothing for any other module.
void printLaunches(const ModuleInfo& info);

}  // namespace kiln::cli
