#include "lib/kernel/accuracy.h"

#include <algorithm>

namespace kiln {
namespace {

/// A lowered product stages its operands in the narrow type, or uses an instruction that is named for it.
bool uses(const Function& kernel, std::string_view narrowType) {
  bool found = false;
  walk(kernel.body, [&](const Stmt& statement) {
    const auto* intrinsic = std::get_if<stmt::Intrinsic>(&statement);
    found |= intrinsic != nullptr && intrinsic->name.find(narrowType) != std::string::npos;
    for (const Access& access : accessesOf(statement)) found |= nameOf(access.buffer->dtype) == narrowType;
  });
  return found;
}

}  // namespace

Precision precisionUsedBy(const Plan& plan, const Target& target) {
  if (target.precision == Precision::Fp32) return Precision::Fp32;
  const std::string_view type = target.precision == Precision::Fp16 ? "f16" : nameOf(target.precision);
  const bool isUsed =
      std::ranges::any_of(
          plan.kernels, [](const auto& kernel) { return kernel.impl.find(".int16") != std::string::npos; }) ||
      (!plan.images.empty() && imageType(target) != DType::F32) ||
      std::ranges::any_of(plan.functions, [&](const Function& kernel) { return uses(kernel, type); });
  return isUsed ? target.precision : Precision::Fp32;
}

}  // namespace kiln
