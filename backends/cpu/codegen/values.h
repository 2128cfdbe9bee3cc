// Expressions as LLVM values.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <unordered_map>

#include "lib/ir/expr.h"

namespace kiln::cpu {

/// Emits each expression once in the innermost block that needs it, and leaves hoisting to LLVM.
class ValueEmitter {
 public:
  explicit ValueEmitter(llvm::IRBuilder<>& ir) : ir_(ir) {}

  llvm::Value* emit(Expr e);
  /// `e` with `lanes` lanes, spread over them if it has one.
  llvm::Value* emit(Expr e, int lanes);
  void bind(Expr var, llvm::Value* value);

  /// F16 and BF16 are carried as their bits, and an Index is as wide as a pointer.
  llvm::Type* typeOf(DType dtype, int lanes) const;

  /// Runs `body`, then forgets the values that it emitted, which later code may not see.
  void scoped(const std::function<void()>& body);

 private:
  int indexBits() const;
  llvm::Value* build(Expr e);
  llvm::Value* buildShuffle(Expr e);
  llvm::Value* buildCast(Expr e);
  llvm::Value* buildIndexDivision(Expr e);
  llvm::Value* buildLaneTest(Expr e);
  llvm::Value* buildFloatOp(Op op, llvm::ArrayRef<llvm::Value*> args);
  llvm::Value* buildIntegerOp(Op op, DType dtype, llvm::ArrayRef<llvm::Value*> args);
  llvm::Constant* laneNumbers(DType dtype, int lanes) const;

  llvm::IRBuilder<>& ir_;
  std::unordered_map<Expr, llvm::Value*> values_;
  Exprs emitted_;
};

}  // namespace kiln::cpu
