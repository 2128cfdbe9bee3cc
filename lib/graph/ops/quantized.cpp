// Quantization's elementwise ops, and the graph arithmetic around a schedule's integer sums.
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

// Floats from 2^23 to 2^24 are a unit apart, so adding this rounds to even, into the low bits.
constexpr double kRounder = 0x1.8p23;
constexpr int kSignBit = 0x80;

Expr operand(const Node& node, Operands& in, int input, const Exprs& index) {
  return in.load(input, broadcastIndex(index, node.inputs[input]->shape()));
}

Expr toByte(Expr rounded, Expr zero, DType dtype) { return cast(dtype, bitcast(DType::I32, rounded) + zero); }

// The reverse, for a byte that the same kernel has just made. Its float is then still at hand.
std::optional<Expr> roundedBehind(Expr byte, Expr zero) {
  Expr inner = byte;
  while (!inner->args.empty() && !isFloat(inner->dtype)) inner = inner->args[0];
  const bool matches = inner->dtype == DType::F32 && inner->op == Op::Add &&
                       inner == inner->args[0] + kRounder && toByte(inner, zero, byte->dtype) == byte;
  return matches ? std::optional(inner) : std::nullopt;
}

Expr quantizeElement(const Node& node, Operands& in, const Exprs& index) {
  const DType dtype = node.output()->dtype();
  const Expr zero = cast(DType::I32, operand(node, in, 1, index));
  const auto limit = [&](int value) {
    return zero.isConst() ? constant(DType::F32, value - zero.value()) : cast(DType::F32, value - zero);
  };
  const int lowest = dtype == DType::I8 ? -128 : 0;
  const Expr clamped = min(max(operand(node, in, 0, index), limit(lowest)), limit(lowest + 255));
  return toByte(clamped + kRounder, zero, dtype);
}

Expr dequantizeElement(const Node& node, Operands& in, const Exprs& index) {
  const Expr x = operand(node, in, 0, index);
  const Expr zero = cast(DType::I32, operand(node, in, 2, index));
  const std::optional<Expr> rounded = roundedBehind(x, zero);
  const Expr steps = rounded ? *rounded - kRounder : cast(DType::F32, cast(DType::I32, x) - zero);
  return steps * operand(node, in, 1, index);
}

// asOperand, on a whole tensor, widened to I32.
Val operandValues(Val bytes, Val zero, DType operand) {
  using namespace ops;
  const Val wide = cast(bytes, DType::I32);
  if (operand == DType::I16) return wide - cast(zero, DType::I32);
  if (operand == bytes.dtype()) return wide;
  return operand == DType::U8 ? wide + kSignBit : wide - kSignBit;
}

}  // namespace

OpDefs quantizedOps() {
  return {
      {.name = "quantize",
       .pattern = Pattern::Elementwise,
       .operands = 2,
       .infer = [](const Node& node) { return Types{{node.inputs[1]->dtype(), commonShape(node)}}; },
       .element = quantizeElement},
      {.name = "dequantize",
       .pattern = Pattern::Elementwise,
       .operands = 3,
       .infer = [](const Node& node) { return Types{{DType::F32, commonShape(node)}}; },
       .element = dequantizeElement},
  };
}

bool isIntegerProduct(const Node& node) {
  const bool packed = node.is("packed_conv") || node.is("packed_matmul") || node.is("winograd_conv");
  return node.is("integer_conv") || node.is("integer_matmul") || (packed && node.inputs.size() == 3);
}

Expr asOperand(Expr byte, Expr zero, DType operand) {
  if (operand == DType::I16) return cast(operand, byte) - cast(operand, zero);
  return byte->dtype == operand ? byte : cast(operand, byte ^ kSignBit);
}

namespace ops {

Val quantize(Val steps, Val zero) {
  KILN_CHECK(steps.dtype() == DType::F32 && isByte(zero.dtype()));
  return steps.builder().add("quantize", broadcastTogether({steps, zero}));
}

Val dequantize(Val x, Val scale, Val zero) {
  KILN_CHECK(isByte(x.dtype()) && scale.dtype() == DType::F32 && zero.dtype() == x.dtype());
  return x.builder().add("dequantize", broadcastTogether({x, scale, zero}));
}

Val integerConv(const Node& conv, Val x, Val weight, Val zero) {
  KILN_CHECK(isByte(x.dtype()) && weight.dtype() == DType::I8 && zero.dtype() == x.dtype());
  return x.builder().add("integer_conv", {x, weight, reshape(zero, {})}, conv.attrs);
}

Val integerMatmul(Val a, Val b, Val zero) {
  KILN_CHECK(isByte(a.dtype()) && b.dtype() == DType::I8 && zero.dtype() == a.dtype());
  return a.builder().add("integer_matmul", {a, b, reshape(zero, {})});
}

Val withoutZeroPoint(Val sums, const Node& node, DType operand) {
  if (!isByte(operand)) return sums;
  GraphBuilder& g = sums.builder();
  const Val zero = g.wrap(node.inputs[2]);
  const Tensor* known = zero->constant();
  const int shift = operand == zero.dtype() ? 0 : operand == DType::U8 ? kSignBit : -kSignBit;
  if (known != nullptr && known->getInt(0) + shift == 0) return sums;

  const Val weight = cast(g.wrap(node.inputs[1]), DType::I32);
  Val totals;
  if (node.is("integer_conv")) {
    const Shape perChannel = withDim(Shape(weight.rank() - 1, 1), 0, weight.dim(0));
    Ints axes = firstAxes(weight.rank());
    axes.erase(axes.begin());
    totals = reshape(reduce(weight, axes, Reducer::Sum), perChannel);
  } else {
    totals = reduce(weight, {weight.rank() - 2}, Reducer::Sum);
  }
  return sums - operandValues(zero, zero, operand) * totals;
}

Val packInputChannels(GraphBuilder& g, const Node& conv, DType operand, int depth, Exprs before,
                      const Exprs& after) {
  const Val x = g.wrap(conv.inputs[0]);
  const Val zero = g.wrap(conv.inputs[2]);
  const int bits = bitsOf(operand);
  const auto word = [&](int64_t count, const std::function<Val(int64_t)>& bytes) {
    Val packed;
    for (int64_t i = 0; i < count; ++i) {
      const Val field = operandValues(bytes(i), zero, operand) & ((1 << bits) - 1);
      const Val wide = cast(field, depth * bits > 32 ? DType::I64 : DType::I32);
      packed = i == 0 ? wide : packed | (wide * (int64_t{1} << (bits * i)));
    }
    return depth * bits == 16 ? cast(packed, DType::I16) : packed;
  };
  const int64_t channels = x.dim(1).value();
  Vals planes;
  for (int64_t first = 0; first < channels; first += depth) {
    const Val plane = word(std::min<int64_t>(depth, channels - first),
                           [&](int64_t i) { return sliceAxis(x, 1, first + i, 1); });
    planes.push_back(pad(plane, word(depth, [&](int64_t) { return zero; }), before, after));
  }
  return concat(planes, 1);
}

}  // namespace ops
}  // namespace kiln
