// The dot products of dot_product.h, as the CPU's own instruction or as a portable expansion.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "backends/cpu/dot_product.h"

namespace kiln::cpu {

llvm::Value* emitDotProduct(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu,
                            llvm::Value* total, llvm::Value* left, llvm::Value* right);

/// `rows` vectors of the type `row`, which lie `stride` elements apart, as one.
llvm::Value* emitTileLoad(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, llvm::Type* row,
                          int rows, llvm::Value* address, llvm::Value* stride);

/// Its rows follow each other from `address` on.
void emitTileStore(llvm::IRBuilder<>& ir, const DotProduct& dot, const CpuSpec& cpu, llvm::Value* sums,
                   llvm::Value* address);

}  // namespace kiln::cpu
