// Ops that make a tensor from attributes or from a few numbers.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Tensor constantValue(Call& call) {
  if (call.has("value_int")) return Tensor::ofInts(DType::I64, {}, {call.integer("value_int")});
  if (call.has("value_float")) return Tensor::ofDoubles(DType::F32, {}, {call.real("value_float")});
  if (call.has("value_ints")) {
    const Ints values = call.ints("value_ints");
    return Tensor::ofInts(DType::I64, {std::ssize(values)}, values);
  }
  if (call.has("value_floats")) {
    const Reals values = call.reals("value_floats");
    return Tensor::ofDoubles(DType::F32, {std::ssize(values)}, values);
  }
  if (call.has("value_string") || call.has("value_strings")) fail("strings are not supported");
  return call.tensor(call.has("sparse_value") ? "sparse_value" : "value");
}

Outputs constantOfShape(Call& call) {
  const Tensor value = call.has("value") ? call.tensor("value") : Tensor(DType::F32, {});
  if (value.size() != 1) fail("attribute 'value' has {} elements, but must have one", value.size());
  return broadcast(call.g.constant(value.reshaped({})), call.countsIn(call.input(0)));
}

Outputs eyeLike(Call& call) {
  const Val x = call.input(0, 2);
  const Val diagonal = positions(call.g, x.dim(1)) - positions(call.g, x.dim(0), 0, 2);
  return cast(eq(diagonal, number(call.g, call.integer("k", 0))), call.dtype("dtype", x.dtype()));
}

Expr rangeLength(Call& call, Val start, Val limit, Val delta) {
  const std::optional<Tensor> step = call.known(delta);
  if (step && step->getDouble(0) == 0) fail("the step must not be 0");
  if (isFloat(start.dtype())) return call.countIn(max(cast(ceil((limit - start) / delta), DType::I64), 0));
  const Val span = cast(limit, DType::I64) - cast(start, DType::I64);
  const Val stride = abs(cast(delta, DType::I64));
  return call.countIn((max(select(delta < 0, -span, span), 0) + stride - 1) / stride);
}

Outputs range(Call& call) {
  call.ignore("stash_type");
  const Val start = promoted(call.scalar(0));
  const Val delta = promoted(call.scalar(2));
  const Expr length = rangeLength(call, start, promoted(call.scalar(1)), delta);
  return cast(positions(call.g, length, 0, 1, start.dtype()) * delta + start, call.input(0).dtype());
}

Outputs oneHot(Call& call) {
  const Val indices = cast(call.input(0), DType::I64);
  const Expr depth = call.countIn(cast(call.scalar(1), DType::I64));
  const Val values = reshape(call.input(2), {2});
  const int64_t axis = call.axis(indices.rank() + 1, -1);
  const Val wrapped =
      call.opset < 11 ? indices : select(indices < 0, indices + number(call.g, depth), indices);
  const Val hot = eq(unsqueeze(wrapped, axis), positions(call.g, depth, axis, indices.rank() + 1));
  return select(hot, pick(values, 0, 1), pick(values, 0, 0));
}

}  // namespace

OnnxOps generatorOps() {
  return {
      {"Constant", 1, [](Call& call) { return call.g.constant(constantValue(call)); }},
      {"ConstantOfShape", 9, constantOfShape},
      {"EyeLike", 9, eyeLike},
      {"OneHot", 9, oneHot},
      {"Range", 11, range},
  };
}

}  // namespace kiln::frontend
