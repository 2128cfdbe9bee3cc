// Matrices as a warp holds them for its tensor cores.
//
// Every `mma.sync` that Kiln uses multiplies 16 rows by 8 columns, over 32 bytes of k, so all share one
// layout. Words of bytes lie as TF32 values do.
#pragma once

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/stager.h"

namespace kiln::gpu {

struct MatrixInstruction {
  DType operand;     ///< Of the left side. F32 means TF32.
  const char* name;  ///< In the prelude, which builds it from smaller shapes on Turing.
  int oldestArchitecture;
};
const MatrixInstruction& matrixInstructionFor(Arithmetic arithmetic);

constexpr int64_t kFragmentRows = 16, kFragmentColumns = 8;
/// Of one thread, in a fragment.
constexpr int kFragmentSums = 4;

/// A thread's place in every fragment. It holds the words `place` and `place + 4` along k of the left rows
/// `line` and `line + 8` and of the right column `line`. Its sums lie in those two rows.
struct FragmentLane {
  static constexpr int64_t kLines = 8, kPlaces = 4;
  Expr lane, line, place;

  explicit FragmentLane(Expr thread)
      : lane(thread % kWarpSize), line(lane / kPlaces), place(thread % kPlaces) {}

  /// Of the sums `2 * half` and `2 * half + 1`.
  Expr row(int half) const { return line + half * kLines; }
  Expr columns() const { return place * 2 + laneIndex(2); }

  /// What it gives `ldmatrix` for 16 rows of 32 bytes. It gets four words: rows 0 to 7 and rows 8 to 15 of
  /// the first 16 bytes, and then of the rest. That is a left operand. Transposed, words 0 and 1 and words 2
  /// and 3 are two right ones.
  Access square(const Slice& from, Expr row, Expr column) const {
    const int chunk = 16 / bytesOf(from.buffer->dtype);
    return {from.buffer, from.at(row + lane % 16, column + lane / 16 * chunk), chunk};
  }
};

inline Expr pairOf(Expr vector, int first, int second) {
  return pack({extract(vector, first), extract(vector, second)});
}

/// `sums` plus the product.
Expr multiplyFragments(LoopBuilder& code, Arithmetic arithmetic, Expr left, Expr right, Expr sums);
inline void multiplyFragments(LoopBuilder& code, Arithmetic arithmetic, Expr left, Expr right,
                              Register sums) {
  code.assign(sums, multiplyFragments(code, arithmetic, left, right, code.read(sums)));
}

/// A fragment of floats as the sum of two of TF32.
struct SplitFragment {
  Expr high, low;

  SplitFragment(LoopBuilder& code, Arithmetic arithmetic, Expr floats);
};
/// Adds the products of each left fragment and the right one in the same place, as accurately as FMAs would.
void multiplySplit(LoopBuilder& code, const std::vector<SplitFragment>& left,
                   const std::vector<SplitFragment>& right, Register sums);

}  // namespace kiln::gpu
