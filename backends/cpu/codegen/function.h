#pragma once

#include <llvm/IR/Module.h>

#include "lib/ir/loop.h"
#include "lib/target/target.h"

namespace kiln::cpu {

/// Adds a kernel to `module`, with the signature that lib/kernel/device_code.h gives.
void emitFunction(llvm::Module& module, const Function& function, const CpuSpec& cpu);

/// Adds one block of a kernel as an internal function of its buffers, its `sharedBuffersOf`, its scalars and
/// the block's number.
llvm::Function* emitBody(llvm::Module& module, const Function& function, const CpuSpec& cpu);

llvm::Function* declareFunction(llvm::Module& module, const std::string& name, llvm::Type* result,
                                llvm::ArrayRef<llvm::Type*> parameters, const CpuSpec& cpu);

}  // namespace kiln::cpu
