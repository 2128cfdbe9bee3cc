#include "backends/gpu/schedules/fragments.h"

#include <algorithm>
#include <array>

namespace kiln::gpu {
namespace {

constexpr std::array<MatrixInstruction, 5> kMatrixInstructions = {{
    {DType::F16, "mma_f16", 75},
    {DType::BF16, "mma_bf16", 80},
    {DType::F32, "mma_tf32", 80},
    {DType::U8, "mma_u8", 75},
    {DType::I8, "mma_i8", 75},
}};

}  // namespace

const MatrixInstruction& matrixInstructionFor(Arithmetic arithmetic) {
  const DType operand = arithmetic.isInteger() ? arithmetic.byte : arithmetic.staged;
  return *std::ranges::find(kMatrixInstructions, operand, &MatrixInstruction::operand);
}

Expr multiplyFragments(LoopBuilder& code, Arithmetic arithmetic, Expr left, Expr right, Expr sums) {
  return callIntrinsic(code, matrixInstructionFor(arithmetic).name, arithmetic.sum(), kFragmentSums,
                       {left, right, sums});
}

SplitFragment::SplitFragment(LoopBuilder& code, Arithmetic arithmetic, Expr floats) {
  // The high part of an infinity is finite, so that it meets the other operand's low part, which may be zero
  // or of either sign, without harm.
  const char* name = arithmetic.losesInfinities ? "round_to_tf32" : "round_to_finite_tf32";
  Exprs parts;
  for (int lane = 0; lane < floats->lanes; ++lane)
    parts.push_back(callIntrinsic(code, name, DType::U32, 1, {extract(floats, lane)}));
  high = pack(parts);
  low = code.let("low", bitcast(DType::U32, floats - bitcast(DType::F32, high)));
}

// A tensor core truncates its sum, and that bias would grow with the depth. So it starts afresh, takes the
// small terms first, and leaves the long sum to additions that round.
void multiplySplit(LoopBuilder& code, const std::vector<SplitFragment>& left,
                   const std::vector<SplitFragment>& right, Register sums) {
  Expr part = pack(Exprs(kFragmentSums, constant(DType::F32, 0)));
  const auto add = [&](Expr a, Expr b) { part = multiplyFragments(code, {Engine::SplitTf32}, a, b, part); };
  for (size_t i = 0; i < left.size(); ++i) {
    add(left[i].low, right[i].high);
    add(left[i].high, right[i].low);
  }
  for (size_t i = 0; i < left.size(); ++i) add(left[i].high, right[i].high);
  code.assign(sums, code.read(sums) + part);
}

}  // namespace kiln::gpu
