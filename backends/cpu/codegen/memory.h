// Loads and stores as LLVM instructions.
#pragma once

#include "backends/cpu/codegen/values.h"
#include "lib/ir/loop.h"
#include "lib/target/target.h"

namespace kiln::cpu {

/// Avoids branches and the processor's slow masked moves where it can: a mask that is the same for all lanes
/// redirects the address, and one known at compile time shortens the vector.
class MemoryEmitter {
 public:
  MemoryEmitter(llvm::IRBuilder<>& ir, ValueEmitter& values, const CpuSpec& cpu)
      : ir_(ir), values_(values), longestVectorBytes_(16 * cpu.vectorBytes) {}

  void bind(const Buffer& buffer, llvm::Value* address) { addresses_[buffer.get()] = address; }
  /// Room on the stack, made at the function's entry.
  llvm::AllocaInst* reserve(llvm::Type* type, int64_t count = 1);

  llvm::Value* load(const Access& from);
  void store(const Access& to, Expr value);
  llvm::Value* addressOf(const Buffer& buffer, Expr offset);

 private:
  llvm::Type* storedType(const Buffer& buffer, int lanes) const;
  llvm::Value* addressIf(Expr condition, const Buffer& buffer, Expr offset, bool writes);
  llvm::Value* loadStored(const Access& from);
  llvm::Value* resized(llvm::Value* vector, int lanes);

  llvm::IRBuilder<>& ir_;
  ValueEmitter& values_;
  int longestVectorBytes_;
  std::unordered_map<const BufferDecl*, llvm::Value*> addresses_;
  llvm::AllocaInst* sink_ = nullptr;
};

}  // namespace kiln::cpu
