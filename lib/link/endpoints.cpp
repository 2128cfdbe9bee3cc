#include "lib/link/endpoints.h"

#include <algorithm>

namespace kiln {
namespace {

// The codes after kDLBfloat are those of DLPack 1.1, which older headers lack.
uint8_t dlpackCode(DType dtype) {
  switch (dtype) {
    case DType::BF16: return kDLBfloat;
    case DType::Bool: return 6;
    case DType::F8E4M3FN: return 10;
    case DType::F8E4M3FNUZ: return 11;
    case DType::F8E5M2: return 12;
    case DType::F8E5M2FNUZ: return 13;
    case DType::F8E8M0: return 14;
    case DType::F4E2M1: return 17;
    default: return isFloat(dtype) ? kDLFloat : isSignedInt(dtype) ? kDLInt : kDLUInt;
  }
}

}  // namespace

DLDataType dlpackType(DType dtype) {
  return {dlpackCode(dtype), static_cast<uint8_t>(bytesOf(dtype) * 8), 1};
}

DimDescription describeDim(Expr dim) {
  if (const auto size = dim.asInt()) return {"", *size, *size, *size};
  const std::string name = toString(dim);
  return {name.empty() ? "?" : name, std::max<int64_t>(dim->range.min, 0), typicalValue(dim), dim->range.max};
}

ShapeKnowledge::ShapeKnowledge(const Plan& plan) : known_{threadCount()} {
  for (const Endpoint& port : plan.inputs) known_.insert(port.shape.begin(), port.shape.end());
}

bool ShapeKnowledge::dependsOnData(Expr e) const {
  return std::ranges::any_of(variablesOf(e), [&](Expr symbol) {
    if (known_.contains(symbol)) return false;
    if (!symbol->definition.defined()) return true;
    if (!abbreviations_.contains(symbol)) abbreviations_.emplace(symbol, dependsOnData(symbol->definition));
    return abbreviations_.at(symbol);
  });
}

bool ShapeKnowledge::dependsOnData(const Exprs& all) const {
  return std::ranges::any_of(all, [&](Expr e) { return dependsOnData(e); });
}

}  // namespace kiln
