// The ops that ONNX Runtime's quantization tool writes in its operator format. Each takes its tensors as
// (values, scale, zero point), and means the float op between a dequantization and a quantization.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Val zeroPointAt(Call& call, int index) { return call.has(index) ? call.scalar(index) : Val(); }

Val realInput(Call& call, int first) {
  return dequantized(call.input(first), cast(call.scalar(first + 1), DType::F32),
                     zeroPointAt(call, first + 2));
}

// With the scale and the zero point that start at input `first`.
Val requantized(Call& call, Val real, int first, DType otherwise) {
  const Val zeroPoint = zeroPointAt(call, first + 1);
  return quantized(real / call.scalar(first), zeroPoint, zeroPoint.defined() ? zeroPoint.dtype() : otherwise);
}

std::function<Outputs(Call&)> unary(const std::function<Val(Call&, Val)>& op) {
  return
      [=](Call& call) { return requantized(call, op(call, realInput(call, 0)), 3, call.input(0).dtype()); };
}

std::function<Outputs(Call&)> binary(Op op) {
  return [=](Call& call) {
    const Val a = realInput(call, 0);
    return requantized(call, ops::binary(op, a, realInput(call, 3)), 6, call.input(0).dtype());
  };
}

std::function<Outputs(Call&)> pooling(Val (*op)(Call&, Val)) {
  return unary([=](Call& call, Val x) {
    const int rank = call.inputOfRank(0, 3).rank();
    const int64_t channels = call.flag("channels_last") ? rank - 1 : 1;
    return moveAxis(op(call, moveAxis(x, channels, 1)), 1, channels);
  });
}

Val globalAverage(Call&, Val x) { return mean(x, axesBetween(2, x.rank())); }

Outputs qLinearWhere(Call& call) {
  const Val x = realInput(call, 1);
  return requantized(call, select(call.input(0), x, realInput(call, 4)), 7, call.input(1).dtype());
}

Val softmaxOf(Call& call, Val x) {
  const int64_t axis = call.axis(x.rank(), -1);
  return softmax(x, axesBetween(axis, call.integer("opset") < 13 ? x.rank() : axis + 1));
}

Outputs qLinearConcat(Call& call) {
  Vals parts = {realInput(call, 2)};
  for (int first = 5; first < call.inputCount(); first += 3) parts.push_back(realInput(call, first));
  return requantized(call, concat(parts, call.axis(parts[0].rank())), 0, call.input(2).dtype());
}

// The bias is in steps of the sums, so it takes their scale and alpha.
Outputs qGemm(Call& call) {
  const auto perColumn = [&](Val parameter) {
    if (!parameter.defined()) return parameter;
    const Expr count = parameter->type.size();
    return reshape(parameter, call.flag("transB") ? Shape{count, 1} : Shape{count});
  };
  call.input(0, 2);  // Checks its rank.
  const Val weightScale = cast(call.input(4), DType::F32);
  const Val weight = dequantized(call.input(3, 2), perColumn(weightScale), perColumn(call.optional(5)));
  Val y = gemmProduct(call, realInput(call, 0), weight);
  if (call.has(6))
    y = y + cast(call.input(6), DType::F32) * scaled(call.scalar(1) * weightScale, call.real("alpha", 1));
  return call.has(7) ? requantized(call, y, 7, call.input(0).dtype()) : y;
}

}  // namespace

OnnxOps qLinearOps() {
  return {
      {"com.microsoft.QGemm", 1, qGemm},
      {"com.microsoft.QLinearAdd", 1, binary(Op::Add)},
      {"com.microsoft.QLinearAveragePool", 1, pooling(averagePool)},
      {"com.microsoft.QLinearConcat", 1, qLinearConcat},
      {"com.microsoft.QLinearGlobalAveragePool", 1, pooling(globalAverage)},
      {"com.microsoft.QLinearLeakyRelu", 1,
       unary([](Call& call, Val x) { return select(x < 0, x * call.real("alpha", 0.01F), x); })},
      {"com.microsoft.QLinearMul", 1, binary(Op::Mul)},
      {"com.microsoft.QLinearSigmoid", 1, unary([](Call&, Val x) { return sigmoid(x); })},
      {"com.microsoft.QLinearSoftmax", 1, unary(softmaxOf)},
      {"com.microsoft.QLinearWhere", 1, qLinearWhere},
  };
}

}  // namespace kiln::frontend
