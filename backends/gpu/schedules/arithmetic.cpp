#include "backends/gpu/schedules/arithmetic.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/gpu/schedules/fragments.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"

namespace kiln::gpu {
namespace {

// Added as a float, since a carry out of the bits would turn some NaNs into zeros.
constexpr double kSignAndExponent = 0xff800000, kHalfUnit = 0x1p-11;

std::string refusalToSplit(const Node& product, const Target& target) {
  // A denormal number's low half is too small for TF32.
  if (product.marks.isExact) return "its result feeds an op that is not continuous";
  if (product.output()->dtype() != DType::F32 || target.precision != Precision::Fp32)
    return "it is for f32 at full precision";
  // Three TF32 products, each at half the rate of one on halves.
  const auto gains = [](const GpuCard& card) { return card.halfProductsPerClock > 6 * card.fmasPerClock; };
  const auto slow = std::ranges::find_if_not(target.gpu.cards, gains);
  return slow == target.gpu.cards.end() ? "" : fmt::format("the FMA units of the {} are faster", slow->name);
}

}  // namespace

Arithmetic Arithmetic::of(Engine engine, DType dtype, const Target& target) {
  if (engine != Engine::TensorCores) return {engine};
  return {engine, dtype == DType::F32 ? halfType(target).value_or(dtype) : dtype};
}

Arithmetic Arithmetic::of(Engine engine, const Node& product, const Target& target) {
  if (isIntegerProduct(product)) return {engine, DType::U32, product.inputs[0]->dtype()};
  return of(engine, product.output()->dtype(), target);
}

std::string Arithmetic::refusal(Engine engine, const Node& product, const Target& target) {
  if (isIntegerProduct(product)) return "";
  const DType dtype = product.output()->dtype();
  if (dtype != DType::F32 && dtype != DType::F16 && dtype != DType::BF16)
    return "it takes only f32, f16 and bf16";
  if (engine == Engine::Fma) return "";
  if (engine == Engine::TensorCores && dtype == DType::F32 && target.precision == Precision::Fp32)
    return "tensor cores need --precision tf32, fp16 or bf16";
  if (target.gpu.architectures.front() < matrixInstructionFor(of(engine, dtype, target)).oldestArchitecture)
    return "tf32 and bf16 tensor cores need --arch sm_80 or later";
  return engine == Engine::SplitTf32 ? refusalToSplit(product, target) : "";
}

Expr roundedForTf32(Expr value) {
  const Expr power = bitcast(DType::F32, bitcast(DType::U32, value) & constant(DType::U32, kSignAndExponent));
  return fma(power, kHalfUnit, value);
}

Expr Arithmetic::narrow(Expr value) const { return isTf32() ? roundedForTf32(value) : cast(staged, value); }

Val Arithmetic::narrow(Val operand) const {
  using namespace ops;
  if (!isTf32()) return isNarrowFloat(staged) ? ops::cast(operand, staged) : operand;
  const Val mask = operand.builder().scalar(DType::U32, kSignAndExponent);
  return operand + ops::bitcast(ops::bitcast(operand, DType::U32) & mask, DType::F32) * kHalfUnit;
}

}  // namespace kiln::gpu
