#pragma once

#include "lib/driver/options.h"
#include "tools/cli/commands.h"

namespace kiln::cli {

CompileOptions toOptions(const CompileFlags& flags);

}  // namespace kiln::cli
