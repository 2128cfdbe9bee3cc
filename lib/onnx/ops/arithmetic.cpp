// Elementwise arithmetic, logic and casts.
#include <cmath>
#include <numbers>

#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

using Import = std::function<Outputs(Call&)>;

// Before opset 7 the second operand lined up with the first at "axis".
Val secondOperand(Call& call) {
  const Val b = call.input(1);
  if (call.opset >= 7) return b;
  call.ignore("broadcast");
  if (!call.has("axis")) return b;
  const int rank = call.input(0).rank();
  const int64_t trailing = rank - call.axis(rank) - b.rank();
  return reshape(b, joined(b.shape(), Shape(std::max<int64_t>(trailing, 0), 1)));
}

Import binaryOp(Op op, bool swapped = false) {
  return [=](Call& call) {
    const Val b = secondOperand(call);
    return swapped ? binary(op, b, call.input(0)) : binary(op, call.input(0), b);
  };
}

Import unaryOp(Op op) {
  return [=](Call& call) { return elementwise(op, {call.input(0)}); };
}

// Integers are whole already.
Import roundingOp(Op op) {
  return [=](Call& call) {
    return isInteger(call.input(0).dtype()) ? call.input(0) : elementwise(op, {call.input(0)});
  };
}

Import formula(Val (*function)(Val)) {
  return [=](Call& call) {
    const Val x = call.input(0);
    return cast(function(isFloat(x.dtype()) ? promoted(x) : cast(x, DType::F32)), x.dtype());
  };
}

Val foldInputs(Call& call, Op op) {
  Val result;
  for (const Val& x : call.inputs())
    result = result.defined() ? binary(op, result, promoted(x)) : promoted(x);
  return result;
}

Import variadicOp(Op op) {
  return [=](Call& call) { return cast(foldInputs(call, op), call.input(0).dtype()); };
}

Val withSignOf(Val x, Val magnitude) { return select(x < 0, -magnitude, magnitude); }

// e^|x| / 2, which is finite a little beyond where e^|x| is.
Val halfExp(Val x) {
  const Val root = exp(abs(x) * 0.5);
  return root * 0.5 * root;
}

Val cosh(Val x) { return halfExp(x) + 0.25 / halfExp(x); }

Val asinh(Val x) {
  const Val a = abs(x);
  const Val near = logOnePlus(a + a * a / (1 + sqrt(1 + a * a)));
  return withSignOf(x, select(a > 1e9, log(a) + std::numbers::ln2, near));
}

Val acosh(Val x) {
  return select(x > 1e9, log(x) + std::numbers::ln2, logOnePlus(x - 1 + sqrt(x - 1) * sqrt(x + 1)));
}
Val atanh(Val x) { return withSignOf(x, logOnePlus(2 * abs(x) / (1 - abs(x))) * 0.5); }

// By squaring, so that it is exact. A negative exponent leaves only what 1 and -1 give.
Val integerPower(Call& call, Val base, Val exponent) {
  int bits = bitsOf(exponent.dtype()) - (isSignedInt(exponent.dtype()) ? 1 : 0);
  if (const auto known = call.known(exponent);
      known && known->size() > 0 && std::ranges::min(known->toInts()) >= 0) {
    bits = std::bit_width(static_cast<uint64_t>(std::ranges::max(known->toInts())));
  }
  Val result = filled(call.g, base.dtype(), broadcastShapes(call.g, base.shape(), exponent.shape()), 1);
  Val square = base;
  for (int bit = 0; bit < bits; ++bit, square = square * square) {
    result = select(eq(exponent & std::ldexp(1, bit), 0), result, result * square);
  }
  return select((exponent < 0) & !eq(abs(base), 1), 0, result);
}

Outputs power(Call& call) {
  const Val base = call.input(0);
  const Val exponent = secondOperand(call);
  if (isInteger(base.dtype()) && isInteger(exponent.dtype())) return integerPower(call, base, exponent);
  const Val x = isFloat(base.dtype()) ? promoted(base) : cast(base, DType::F64);
  const bool isScalar = exponent->type.size() == 1 && exponent.rank() <= base.rank();
  if (const auto known = isScalar ? call.known(exponent) : std::nullopt) {
    if (known->getDouble(0) == 2) return cast(x * x, base.dtype());
    if (known->getDouble(0) == 3) return cast(x * x * x, base.dtype());
  }
  return cast(pow(x, cast(exponent, x.dtype())), base.dtype());
}

Outputs mod(Call& call) {
  const Val a = call.input(0), b = call.input(1);
  if (call.flag("fmod")) return a % b;
  const Val remainder = floorMod(a, b);
  if (!isFloat(a.dtype())) return remainder;
  return select(eq(remainder, 0), select(b < 0, call.g.scalar(a.dtype(), -0.0), 0), remainder);
}

Outputs sign(Call& call) {
  const Val x = call.input(0);
  return select(x > 0, 1, isUnsignedInt(x.dtype()) ? x : select(x < 0, -1, x));
}

Outputs clip(Call& call) {
  Val x = call.input(0);
  if (call.opset < 11) {
    if (call.has("min")) x = max(x, call.real("min"));
    return call.has("max") ? min(x, call.real("max")) : x;
  }
  if (call.has(1)) x = max(x, call.scalar(1));
  return call.has(2) ? min(x, call.scalar(2)) : x;
}

Outputs isInf(Call& call) {
  const Val x = promoted(call.input(0));
  // Nothing equals NaN.
  return eq(x, call.flag("detect_positive", true) ? INFINITY : NAN) |
         eq(x, call.flag("detect_negative", true) ? -INFINITY : NAN);
}

Outputs bitShift(Call& call) {
  call.text("direction");  // It has no default.
  return binary(call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT" ? Op::Shl : Op::Shr, call.input(0),
                call.input(1));
}

// The core cast to F8E8M0 rounds to the nearest power of two.
Val toPowerOfTwo(Val x, const std::string& mode, bool saturate) {
  const Val nearest = cast(x, DType::F8E8M0, saturate);
  if (mode == "nearest") return nearest;
  const Val near = cast(cast(x, DType::F8E8M0, true), x.dtype());
  const Val rounded = mode == "up" ? select(near < x, near * 2, near) : select(near > x, near * 0.5, near);
  return cast(select(x < INFINITY, rounded, x), DType::F8E8M0, saturate);
}

Val castTo(Call& call, DType to) {
  const Val x = call.input(0);
  const bool saturate = call.flag("saturate", true) && isFloat(to) && bitsOf(to) <= 8;
  const std::string mode = call.choice("round_mode", {"up", "down", "nearest"});
  if (to != DType::F8E8M0 || x.dtype() == to) return cast(x, to, saturate);
  return toPowerOfTwo(abs(x.dtype() == DType::F64 ? x : cast(x, DType::F32)), mode, saturate);
}

}  // namespace

OnnxOps arithmeticOps() {
  return {
      {"Abs", 1, unaryOp(Op::Abs)},
      {"Acos", 7, formula([](Val x) { return 2 * atan(sqrt((1 - x) / (1 + x))); })},
      {"Acosh", 9, formula(acosh)},
      {"Add", 1, binaryOp(Op::Add)},
      {"And", 1, binaryOp(Op::And)},
      {"Asin", 7, formula([](Val x) { return atan(x / sqrt((1 - x) * (1 + x))); })},
      {"Asinh", 9, formula(asinh)},
      {"Atan", 7, unaryOp(Op::Atan)},
      {"Atanh", 9, formula(atanh)},
      {"BitCast", 26, [](Call& call) { return bitcast(call.input(0), call.dtype("to")); }},
      {"BitShift", 11, bitShift},
      {"BitwiseAnd", 18, binaryOp(Op::And)},
      {"BitwiseNot", 18, unaryOp(Op::Not)},
      {"BitwiseOr", 18, binaryOp(Op::Or)},
      {"BitwiseXor", 18, binaryOp(Op::Xor)},
      {"Cast", 6, [](Call& call) { return castTo(call, call.dtype("to")); }},
      {"CastLike", 15, [](Call& call) { return castTo(call, call.input(1).dtype()); }},
      {"Ceil", 1, roundingOp(Op::Ceil)},
      {"Clip", 1, clip},
      {"Cos", 7, unaryOp(Op::Cos)},
      {"Cosh", 9, formula(cosh)},
      {"Div", 1, binaryOp(Op::Div), "Dividing an integer by zero gives zero."},
      {"Equal", 1, binaryOp(Op::Eq)},
      {"Erf", 9, formula(erf)},
      {"Exp", 1, unaryOp(Op::Exp)},
      {"Expm1", 29, formula(expMinusOne)},
      {"Floor", 1, roundingOp(Op::Floor)},
      {"Greater", 1, binaryOp(Op::Lt, true)},
      {"GreaterOrEqual", 12, binaryOp(Op::Le, true)},
      {"IsInf", 10, isInf},
      {"IsNaN", 9, [](Call& call) { return isNan(call.input(0)); }},
      {"Less", 1, binaryOp(Op::Lt)},
      {"LessOrEqual", 12, binaryOp(Op::Le)},
      {"Log", 1, unaryOp(Op::Log)},
      {"Log1p", 29, formula(logOnePlus)},
      {"Max", 1, variadicOp(Op::Max)},
      {"Mean", 1,
       [](Call& call) { return cast(foldInputs(call, Op::Add) / call.inputCount(), call.input(0).dtype()); }},
      {"Min", 1, variadicOp(Op::Min)},
      {"Mod", 10, mod},
      {"Mul", 1, binaryOp(Op::Mul)},
      {"Neg", 1, unaryOp(Op::Neg)},
      {"Not", 1, unaryOp(Op::Not)},
      {"Or", 1, binaryOp(Op::Or)},
      {"Pow", 1, power},
      {"Reciprocal", 1, [](Call& call) { return 1 / call.input(0); }},
      {"Round", 11, roundingOp(Op::Round)},
      {"Sign", 9, sign},
      {"Sin", 7, unaryOp(Op::Sin)},
      {"Sinh", 9, formula([](Val x) { return tanh(x) * cosh(x); })},
      {"Sqrt", 1, unaryOp(Op::Sqrt)},
      {"Sub", 1, binaryOp(Op::Sub)},
      {"Sum", 1, variadicOp(Op::Add)},
      {"Tan", 7, formula([](Val x) { return sin(x) / cos(x); })},
      {"Where", 9, [](Call& call) { return select(call.input(0), call.input(1), call.input(2)); }},
      {"Xor", 1, binaryOp(Op::Xor)},
  };
}

}  // namespace kiln::frontend
