// Linear quantization, and the integer products. Sums of integers are exact, in I32.
#include "lib/graph/integer_ops.h"
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

// A scale or a zero point, for a tensor, an axis or blocks along an axis, shaped to broadcast over x.
Val spread(Call& call, Val parameter, Val x) {
  const bool blocked = call.integer("block_size", 0) != 0;
  call.ignore("axis");
  if (parameter->type.size() == 1) return reshape(parameter, {});
  const int64_t axis = call.axis(x.rank(), 1);
  const std::string what = "a scale or a zero point";
  if (!blocked) return alongAxis(expectShape(parameter, {x.dim(axis)}, what), axis, x.rank());
  const int64_t block = call.positive("block_size");
  const Val blocks = unsqueeze(
      expectShape(parameter, withDim(x.shape(), axis, ceilDiv(x.dim(axis), block)), what), axis + 1);
  return sliceAxis(mergeAxes(broadcast(blocks, withDim(blocks.shape(), axis + 1, block)), axis, axis + 2),
                   axis, 0, x.dim(axis));
}

// x less its zero point, in a type that holds sums of products.
Val centered(Val x, Val zeroPoint) {
  const DType wide = isFloat(x.dtype()) ? DType::F32 : DType::I32;
  return zeroPoint.defined() ? cast(x, wide) - cast(zeroPoint, wide) : cast(x, wide);
}

// A parameter that is one number or a vector along `axis`; matrix products also take them shaped already.
Val along(Val parameter, int64_t axis, int64_t rank) {
  if (!parameter.defined() || parameter.rank() != 1) return parameter;
  return parameter.dim(0) == 1 ? reshape(parameter, {}) : alongAxis(parameter, axis, rank);
}
Val perRow(Val parameter) { return along(parameter, 0, 2); }

Val integerConv(Call& call, int x, int xZero, int weight, int weightZero) {
  const Val w = call.inputOfRank(weight, 3);
  return convolve(call, centered(call.input(x), call.has(xZero) ? call.scalar(xZero) : Val()),
                  centered(w, along(call.optional(weightZero), 0, w.rank())));
}

Val integerProduct(const Quantized& a, const Quantized& b) {
  const Val left = centered(a.values, perRow(a.zeroPoint));
  const Val right = centered(b.values, along(b.zeroPoint, 0, 1));
  return left.dtype() == right.dtype() ? multiplyMatrices(left, right)
                                       : multiplyMatrices(cast(left, DType::F32), cast(right, DType::F32));
}

Val integerMatMul(Call& call, int a, int aZero, int b, int bZero) {
  return integerProduct({call.input(a), {}, call.optional(aZero)}, {call.input(b), {}, call.optional(bZero)});
}

Outputs qLinearConv(Call& call) {
  const Val sums = addBias(integerConv(call, 0, 2, 3, 5), call.optional(8));
  const Val scale = call.scalar(1) * along(call.input(4), 1, sums.rank()) / call.scalar(6);
  return quantized(cast(sums, DType::F32) * scale, call.scalar(7), call.input(7).dtype());
}

Outputs qLinearMatMul(Call& call) {
  const Val sums = cast(integerMatMul(call, 0, 2, 3, 5), DType::F32);
  const Val scale = promoted(perRow(call.input(1))) * promoted(along(call.input(4), 0, 1)) /
                    promoted(perRow(call.input(6)));
  return quantized(sums * scale, perRow(call.input(7)), call.input(7).dtype());
}

Outputs dynamicQuantizeLinear(Call& call) {
  const Quantized x = quantizedDynamically(call.input(0));
  return Vals{x.values, x.scale, x.zeroPoint};
}

Val withBiasAt(Call& call, int index, Val y) { return call.has(index) ? y + call.input(index, 1) : y; }

Outputs dynamicQuantizeMatMul(Call& call) {
  const Quantized weight{call.input(1), call.input(2), call.optional(3)};
  return withBiasAt(call, 4, realProduct(quantizedDynamically(call.input(0)), weight));
}

Outputs matMulIntegerToFloat(Call& call) {
  // The optimiser fuses any Mul of two scales, so a vector in either place runs along the columns.
  const Val sums = cast(integerMatMul(call, 0, 4, 1, 5), DType::F32);
  const Val scale = promoted(along(call.input(2), 0, 1)) * promoted(along(call.input(3), 0, 1));
  return withBiasAt(call, 6, cast(sums * scale, call.input(2).dtype()));
}

}  // namespace

Quantized quantizedDynamically(Val x) {
  const auto extreme = [&](Reducer reducer) { return reshape(reduce(x, firstAxes(x.rank()), reducer), {}); };
  const Val low = min(extreme(Reducer::Min), 0);
  const Val high = max(extreme(Reducer::Max), 0);
  const Val scale = select(eq(low, high), 1, (high - low) / 255);
  const Val zeroPoint = quantized(-low / scale, {}, DType::U8);
  return {quantized(x / scale, zeroPoint, DType::U8), scale, zeroPoint};
}

Val realProduct(const Quantized& a, const Quantized& b) {
  const Val sums = cast(integerProduct(a, b), DType::F32);
  return cast(sums * (promoted(perRow(a.scale)) * promoted(along(b.scale, 0, 1))), b.scale.dtype());
}

Val quantized(Val steps, Val zeroPoint, DType to, bool saturate) {
  if (isFloat(to))
    return cast(zeroPoint.defined() ? steps + cast(zeroPoint, steps.dtype()) : steps, to, saturate);
  if (isByte(to) && steps.dtype() == DType::F32)
    return quantize(steps, zeroPoint.defined() ? zeroPoint : steps.builder().scalar(to, 0));
  if (bitsOf(to) > 16) steps = cast(steps, DType::F64);
  const Val whole = zeroPoint.defined() ? round(steps) + cast(zeroPoint, steps.dtype()) : round(steps);
  return saturated(whole, to);
}

Val dequantized(Val x, Val scale, Val zeroPoint) {
  if (!isByte(x.dtype()) || (zeroPoint.defined() && zeroPoint.dtype() != x.dtype()))
    return cast(centered(x, zeroPoint), DType::F32) * scale;
  return dequantize(x, scale, zeroPoint.defined() ? zeroPoint : x.builder().scalar(x.dtype(), 0));
}

Val quantizeLinear(Call& call) {
  const Val x = call.input(0);
  const Val scale = spread(call, call.input(1), x);
  const Val zeroPoint = call.has(2) ? spread(call, call.input(2), x) : Val();
  const DType to = call.dtype("output_dtype", call.has(2) ? zeroPoint.dtype() : DType::U8);
  if (call.has(2) && zeroPoint.dtype() != to) fail("output_dtype differs from the zero point's type");
  const bool dividesAsScale = isFloat(scale.dtype()) && scale.dtype() != DType::F8E8M0;
  const DType precision = call.dtype("precision", dividesAsScale ? scale.dtype() : DType::F32);
  const auto rounded = [&](Val value) { return promoted(cast(value, precision)); };
  return quantized(rounded(rounded(x) / rounded(scale)), zeroPoint, to, call.flag("saturate", true));
}

Val dequantizeLinear(Call& call) {
  const Val x = call.input(0);
  const Val scale = spread(call, call.input(1), x);
  const Val zeroPoint = call.has(2) ? spread(call, call.input(2), x) : Val();
  const DType to = call.dtype("output_dtype", scale.dtype() == DType::F8E8M0 ? DType::F32 : scale.dtype());
  return cast(dequantized(x, cast(scale, DType::F32), zeroPoint), to);
}

OnnxOps quantizationOps() {
  return {
      {"ConvInteger", 10, [](Call& call) { return integerConv(call, 0, 2, 1, 3); }},
      {"DequantizeLinear", 10, dequantizeLinear},
      {"DynamicQuantizeLinear", 11, dynamicQuantizeLinear},
      {"MatMulInteger", 10, [](Call& call) { return integerMatMul(call, 0, 2, 1, 3); }},
      {"QLinearConv", 10, qLinearConv},
      {"QLinearMatMul", 10, qLinearMatMul},
      {"QuantizeLinear", 10, quantizeLinear},
      {"com.microsoft.DynamicQuantizeMatMul", 1, dynamicQuantizeMatMul},
      {"com.microsoft.MatMulInteger16", 1,
       [](Call& call) { return integerProduct({call.input(0)}, {call.input(1)}); }},
      {"com.microsoft.MatMulIntegerToFloat", 1, matMulIntegerToFloat},
  };
}

}  // namespace kiln::frontend
