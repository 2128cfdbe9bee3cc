// The core ops of 8-bit quantized models, and what their schedules share. A "byte" tensor is I8 or U8, and
// its zero point has the same dtype.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/window.h"

namespace kiln {

inline bool isByte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

/// Whether `node` is an "integer_conv" or an "integer_matmul", before or after alter-op-layout.
bool isIntegerProduct(const Node& node);

/// A byte of an integer product's input, as an instruction that takes `operand` needs it. I16 has room to
/// take the zero point off. A byte type has not, so the zero point shifts along with the value and stays in
/// the sums: see `withoutZeroPoint`. Either way, padding is `asOperand(zero, zero, operand)`.
Expr asOperand(Expr byte, Expr zero, DType operand);

namespace ops {

/// "quantize": F32 `steps`, rounded to even, plus the zero point, saturated. NaN gives the lowest value.
Val quantize(Val steps, Val zero);
/// "dequantize": (x - zero) * scale, in F32. Like `quantize`, it is elementwise and broadcasts.
Val dequantize(Val x, Val scale, Val zero);

/// "integer_conv"; inputs: x, weight, zero. The conv of x - zero with an I8 weight, exact in I32. `conv` has
/// checked the shapes and gives the attributes. The zero point has rank 0.
Val integerConv(const Node& conv, Val x, Val weight, Val zero);
/// "integer_matmul", likewise, on operands that are aligned as a matmul node's are.
Val integerMatmul(Val a, Val b, Val zero);

/// The value of the integer product `node`, from `sums` that a schedule made of its input as `operand`.
Val withoutZeroPoint(Val sums, const Node& node, DType operand);

/// The input of an integer conv as `operand`, with each `depth` channels side by side in one integer, the
/// first lowest. It is padded by `before` and `after`.
Val packInputChannels(GraphBuilder& g, const Node& conv, DType operand, int depth, Exprs before,
                      const Exprs& after);

}  // namespace ops
}  // namespace kiln
