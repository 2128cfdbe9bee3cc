// TVM's way of naming a target and the shapes of inputs, turned into Kiln's.
#pragma once

#include "tools/cli/commands.h"

namespace kiln::cli {

/// Rewrites a --target such as "llvm -mcpu=skylake-avx512" as --target and --arch, and --input-shapes as
/// --input-shape. Kiln's own spellings stay as they are.
CompileFlags withoutTvmSpellings(CompileFlags flags);

}  // namespace kiln::cli
