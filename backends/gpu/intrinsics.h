// The GPU's intrinsics: functions of the same names in backends/cuda/prelude.cpp. OpenCL has only `dot_*`.
#pragma once

#include "lib/ir/loop_builder.h"
#include "lib/target/launch_cost.h"

namespace kiln::gpu {

inline Expr callIntrinsic(LoopBuilder& code, const std::string& name, DType dtype, int lanes, Exprs args,
                          std::vector<Access> reads = {}) {
  const Expr result = makeVar(name, dtype, lanes);
  code.emit(stmt::Intrinsic{name, {result}, std::move(args), std::move(reads)});
  return result;
}

/// `sum` plus the four products of the bytes in two words. Those of `right` are I8.
inline Expr dotBytes(LoopBuilder& code, DType leftByte, Expr left, Expr right, Expr sum) {
  return callIntrinsic(code, "dot_" + std::string(nameOf(leftByte)), DType::I32, 1, {left, right, sum});
}

/// `value` as the thread has it whose number differs from this one's in the bits of `mask`.
inline Expr shuffleXor(LoopBuilder& code, Expr value, Expr mask) {
  return callIntrinsic(code, "shuffle_xor", value->dtype, 1, {value, mask});
}

/// The thread's number, of which the compiler knows nothing but that it is below `bound`.
inline Expr readThread(LoopBuilder& code, Expr bound) {
  const Expr fresh = makeCounter("thread", bound);
  code.emit(stmt::Intrinsic{"read_thread", {fresh}});
  return fresh;
}

/// Emits `body` with the thread's number read afresh. What follows from that number is then worked out here,
/// and holds no register through the loop around it.
inline void withoutHoisting(LoopBuilder& code, Expr thread, const LoopBuilder::Body& body) {
  const Expr fresh = readThread(code, thread->range.max + 1);
  Block block = code.collect(body);
  rewriteOperands(block, [&](Expr e) { return dependsOn(e, thread) ? substitute(e, {{thread, fresh}}) : e; });
  for (Stmt& statement : block) code.emit(std::move(statement));
}

/// Starts to copy 8 or 16 bytes from global to shared memory; zeros, if the source is masked.
inline void copyAsync(LoopBuilder& code, const Access& to, const Access& from) {
  const std::string name = "copy_async<" + std::to_string(to.lanes * bytesOf(to.buffer->dtype)) + ">";
  code.emit(stmt::Intrinsic{name, {}, {from.mask}, {{from.buffer, from.offset, from.lanes}}, {to}});
}
/// Makes the thread's copies since the last commit a group.
inline void commitCopies(LoopBuilder& code) { code.emit(stmt::Intrinsic{"commit_copies"}); }
/// Waits until at most the newest `pending` groups are still on their way.
inline void awaitCopies(LoopBuilder& code, int64_t pending) {
  code.emit(stmt::Intrinsic{"await_copies<" + std::to_string(pending) + ">"});
}

/// The warp loads four matrices of 8 rows of 16 bytes, each thread naming one row, as tensor core fragments.
inline Expr loadMatrices(LoopBuilder& code, const Access& row, bool transposed) {
  return callIntrinsic(code, transposed ? "load_transposed" : "load_matrices", DType::U32, 4, {}, {row});
}

}  // namespace kiln::gpu
