// An anchor's input as an operand of the GEMM, whichever of its last two axes lies innermost.
#pragma once

#include "backends/gpu/schedules/schedules.h"

namespace kiln::gpu {

inline Shape leadingDims(const Shape& shape, size_t dropped) {
  return {shape.begin(), shape.end() - dropped};
}

/// Whether a matrix's second to last axis lies innermost.
inline bool isTransposed(const Value* matrix) { return innermostAxis(matrix->type) == matrix->rank() - 2; }
inline int64_t runOf(const Value* matrix) {
  return knownDivisor(matrix->shape()[matrix->rank() - (isTransposed(matrix) ? 2 : 1)]);
}

enum class Side : uint8_t { Left, Right };

/// `index` maps (batch, m or n, k) to the output's leading axes and then the matrix's own two.
inline GemmOperand matrixOperand(Kernel& kernel, int input, Side side,
                                 std::function<Exprs(Expr, Expr, Expr)> index) {
  const Value* matrix = kernel.node.inputs[input];
  const auto load = [=, &kernel](LoopBuilder& code, Expr batch, Expr outer, Expr k, Expr lane, Expr mask) {
    Exprs at = index(batch, outer, k);
    Expr& along = at[at.size() - (isTransposed(matrix) ? 2 : 1)];
    along = along + lane;
    return kernel.ports.load(code, input, broadcastIndex(at, matrix->shape()), mask);
  };
  return {isTransposed(matrix) == (side == Side::Right), runOf(matrix), load};
}

}  // namespace kiln::gpu
