// Matrices as a warp holds them for its tensor cores.
//
// `mma.sync` multiplies 16 rows by 8 columns, over 32 bytes of k. Thread 4 * g + t of the warp holds the sums
// of rows g and g + 8 in columns 2 * t and 2 * t + 1. Words of bytes lie as TF32 values do.
#pragma once

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/stager.h"

namespace kiln::gpu {

constexpr int64_t kFragmentRows = 16, kFragmentColumns = 8;
/// Of one thread, in a fragment.
constexpr int kFragmentSums = 4;

/// 16 rows of 32 bytes, as four words: rows 0 to 7 and rows 8 to 15 of the first 16 bytes, and then of the
/// rest. That is a left operand. Transposed, words 0 and 1 and words 2 and 3 are two right ones.
inline Expr loadSquare(LoopBuilder& code, Expr lane, const Slice& from, Expr row, Expr column,
                       bool transposed) {
  const int chunk = 16 / bytesOf(from.buffer->dtype);
  return loadMatrices(code, {from.buffer, from.at(row + lane % 16, column + lane / 16 * chunk), chunk},
                      transposed);
}

inline Expr pairOf(Expr vector, int first, int second) {
  return pack({extract(vector, first), extract(vector, second)});
}

inline void multiplyFragments(LoopBuilder& code, Arithmetic arithmetic, Expr left, Expr right,
                              Register sums) {
  const DType operand = arithmetic.isInteger() ? arithmetic.byte : arithmetic.staged;
  const std::string name = "mma_" + std::string(operand == DType::F32 ? "tf32" : nameOf(operand));
  code.assign(sums,
              callIntrinsic(code, name, arithmetic.sum(), kFragmentSums, {left, right, code.read(sums)}));
}

}  // namespace kiln::gpu
