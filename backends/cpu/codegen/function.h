#pragma once

#include <llvm/IR/Module.h>

#include "lib/ir/loop.h"
#include "lib/target/target.h"

namespace kiln::cpu {

/// Adds a kernel to `module`, with the signature that lib/kernel/device_code.h gives.
void emitFunction(llvm::Module& module, const Function& function, const CpuSpec& cpu);

}  // namespace kiln::cpu
