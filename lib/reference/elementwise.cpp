// Elementwise ops. F32 computes in float, which keeps constant folding quick; the rest in the widest types.
#include <cmath>
#include <cstring>

#include "lib/reference/routines.h"
#include "lib/support/error.h"

namespace kiln::reference {
namespace {

// `function` of the broadcast operands. A function of one operand ignores its second.
template <typename T, typename Function>
Tensor map(const Tensors& operands, const Ints& shape, Function function) {
  constexpr bool kCompares = std::is_same_v<decltype(function(T{}, T{})), bool>;
  using Result = std::conditional_t<kCompares, bool, T>;
  const Tensor& first = operands.front();
  const Tensor& second = operands.back();
  Tensor result(kCompares ? DType::Bool : first.dtype(), shape);
  const T* a = first.as<T>().data();
  const T* b = second.as<T>().data();
  Result* out = result.as<Result>().data();
  forEachRun(shape,
             {broadcastStrides(first.shape(), shape.size()), broadcastStrides(second.shape(), shape.size()),
              stridesOf(shape)},
             [=](const Run& run) {
               for (int64_t i = 0; i < run.length; ++i) {
                 out[run.start[2] + i] = function(a[run.at(0, i)], b[run.at(1, i)]);
               }
             });
  return result;
}

template <typename T>
T floatFunction(Op op, T a, T b) {
  switch (op) {
    case Op::Mod: return std::fmod(a, b);
    case Op::Neg: return -a;
    case Op::Abs: return std::fabs(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Atan: return std::atan(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Pow: return std::pow(a, b);
    default: bug("{} is not defined on floats", nameOf(op));
  }
}

template <typename T>
T integerFunction(Op op, T a, T b, DType dtype) {
  const T negated = 0 - static_cast<uint64_t>(a);
  const bool negative = std::is_signed_v<T> && static_cast<int64_t>(a) < 0;
  const bool byMinusOne = std::is_signed_v<T> && b == T(-1);
  const bool shiftsOut = static_cast<uint64_t>(b) >= static_cast<uint64_t>(bitsOf(dtype));
  switch (op) {
    case Op::Div: return b == 0 ? 0 : byMinusOne ? negated : a / b;
    case Op::Mod: return b == 0 || byMinusOne ? 0 : a % b;
    case Op::Neg: return negated;
    case Op::Abs: return negative ? negated : a;
    case Op::Not: return dtype == DType::Bool ? a ^ 1 : ~a;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Shl: return shiftsOut ? 0 : static_cast<uint64_t>(a) << b;
    case Op::Shr: return shiftsOut ? T(negative ? -1 : 0) : a >> b;
    default: bug("{} is not defined on integers", nameOf(op));
  }
}

template <typename T>
Tensor compute(Op op, const Call& call, DType working) {
  Tensors x;
  for (const Tensor& input : call.inputs) x.push_back(converted(input, working));
  const Ints shape = call.shape();
  switch (op) {
    case Op::Add: return map<T>(x, shape, [](Wrapping<T> a, T b) { return a + b; });
    case Op::Sub: return map<T>(x, shape, [](Wrapping<T> a, T b) { return a - b; });
    case Op::Mul: return map<T>(x, shape, [](Wrapping<T> a, T b) { return a * b; });
    case Op::Min: return map<T>(x, shape, [](T a, T b) { return reduced(Reducer::Min, a, b); });
    case Op::Max: return map<T>(x, shape, [](T a, T b) { return reduced(Reducer::Max, a, b); });
    case Op::Eq: return map<T>(x, shape, std::equal_to<T>());
    case Op::Lt: return map<T>(x, shape, std::less<T>());
    case Op::Le: return map<T>(x, shape, std::less_equal<T>());
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (op == Op::Div) return map<T>(x, shape, std::divides<T>());
    return map<T>(x, shape, [op](T a, T b) { return floatFunction(op, a, b); });
  } else {
    const DType dtype = call.inputs[0].dtype();
    return map<T>(x, shape, [op, dtype](T a, T b) { return integerFunction(op, a, b, dtype); });
  }
}

Tensor arithmetic(Op op, const Call& call) {
  const DType dtype = call.inputs[0].dtype();
  if (computeType(dtype) == DType::F32) return compute<float>(op, call, DType::F32);
  return withWidest(dtype, [&]<typename T>(T) { return compute<T>(op, call, widest(dtype)); });
}

Tensors select(const Call& call) {
  const Tensors& in = call.inputs;
  const Tensor result(in[1].dtype(), call.shape());
  std::vector<Ints> strides;
  for (const Tensor& input : in) strides.push_back(broadcastStrides(input.shape(), result.rank()));
  strides.push_back(stridesOf(result.shape()));
  const int width = bytesOf(result.dtype());
  forEachRun(result.shape(), strides, [&](const Run& run) {
    for (int64_t i = 0; i < run.length; ++i) {
      const int side = in[0].as<uint8_t>()[run.at(0, i)] != 0 ? 1 : 2;
      std::memcpy(result.bytes() + run.at(3, i) * width, in[side].bytes() + run.at(side, i) * width, width);
    }
  });
  return {result};
}

Tensors cast(const Call& call) {
  const DType from = call.node.inputs[0]->dtype();
  const DType to = call.node.get<DType>("to");
  const bool widens = isFloat(from) && bitsOf(to) > bitsOf(from) && !isNarrowFloat(to) && isFloat(to);
  return {widens ? call.inputs[0] : converted(call.inputs[0], to, call.node.flag("saturate"))};
}

Tensors bitcast(const Call& call) {
  const Tensor x = converted(call.inputs[0], call.node.inputs[0]->dtype());
  Tensor result(call.node.get<DType>("to"), x.shape());
  std::memcpy(result.bytes(), x.bytes(), x.byteSize());
  // Integers narrower than a byte are stored extended.
  if (isInteger(result.dtype()) && bitsOf(result.dtype()) < 8) {
    for (int64_t i = 0; i < result.size(); ++i) result.setInt(i, result.getInt(i));
  }
  return {result};
}

Tensors quantize(const Call& call) {
  const double lowest = call.inputs[1].dtype() == DType::I8 ? -128 : 0;
  const Tensors x = {converted(call.inputs[0], DType::F64), converted(call.inputs[1], DType::F64)};
  return {map<double>(x, call.shape(), [=](double steps, double zero) {
    return std::fmin(std::fmax(std::nearbyint(steps) + zero, lowest), lowest + 255);
  })};
}

Tensors dequantize(const Call& call) {
  const auto real = [&](int input) { return converted(call.inputs[input], DType::F64); };
  const Tensor steps = map<double>({real(0), real(2)}, call.shape(), std::minus<>());
  return {map<double>({steps, real(1)}, call.shape(), std::multiplies<>())};
}

}  // namespace

Routines elementwiseRoutines() {
  Routines routines = {{nameOf(Op::Select), select},
                       {"cast", cast},
                       {"bitcast", bitcast},
                       {"quantize", quantize},
                       {"dequantize", dequantize}};
  for (Op op = Op::Add; op <= Op::Pow; op = static_cast<Op>(static_cast<int>(op) + 1)) {
    routines.try_emplace(nameOf(op), [op](const Call& call) { return Tensors{arithmetic(op, call)}; });
  }
  return routines;
}

}  // namespace kiln::reference
