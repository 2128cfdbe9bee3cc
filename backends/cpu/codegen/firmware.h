#pragma once

#include <llvm/IR/Module.h>

#include "lib/kernel/plan.h"
#include "lib/target/target.h"

namespace kiln::cpu {

/// Adds a whole plan to `module` for a processor with no runtime: its weights, its kernels, and a function
/// called `entry` that takes the steps. lib/kernel/firmware.h gives that function's signature.
void emitFirmware(llvm::Module& module, const Plan& plan, const std::vector<Function>& kernels,
                  const std::string& entry, const CpuSpec& cpu);

}  // namespace kiln::cpu
