// The elementwise ops on elements that are expressions of sizes. Whatever could wrap or round is unknown.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/graph/op.h"
#include "lib/onnx/facts.h"
#include "lib/onnx/limits.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kMaxDenominator = 1024;

Expr truthOf(Expr x) {
  const bool isFlag = x->op == Op::Select && x->args[1] == 1 && x->args[2] == 0;
  return isFlag ? x->args[0] : !eq(x, 0);
}
Element flag(Expr condition) { return {select(condition, 1, 0)}; }

Expr truncatedQuotient(Expr a, Expr b) { return select(a >= 0, a / b, -(-a / b)); }

// A fraction that is not binary has been rounded, which only comparing it or making it whole survives.
bool isExact(const Element& x) { return std::has_single_bit(static_cast<uint64_t>(x.denominator)); }

Element fraction(Expr numerator, int64_t denominator) {
  const int64_t common = std::gcd(knownDivisor(numerator), denominator);
  return denominator / common > kMaxDenominator ? Element{}
                                                : Element{numerator / common, denominator / common};
}

Element converted(const Element& x, DType to) {
  if (to == DType::Bool) return flag(truthOf(x.numerator));
  if (to == DType::F32 || to == DType::F64) return x;
  if (to != DType::I32 && to != DType::I64) return {};
  return {truncatedQuotient(x.numerator, x.denominator)};
}

Element unary(const Node& node, const Element& x) {
  if (node.is("cast")) return converted(x, node.get<DType>("to"));
  if (node.is("neg")) return {-x.numerator, x.denominator};
  if (node.is("abs")) return {max(x.numerator, -x.numerator), x.denominator};
  if (node.is("floor")) return {x.numerator / x.denominator};
  if (node.is("ceil")) return {ceilDiv(x.numerator, x.denominator)};
  return node.is("not") && node.output()->dtype() == DType::Bool ? flag(!truthOf(x.numerator)) : Element{};
}

Element divided(std::string_view op, DType dtype, Expr a, Expr b) {
  if (b->range.min < 0 || b == 0) return {};
  if (!isFloat(dtype)) return {op == "div" ? truncatedQuotient(a, b) : select(a >= 0, a % b, -(-a % b))};
  return op == "div" && b.isConst() ? fraction(a, b.value()) : Element{};
}

Element binary(std::string_view op, DType dtype, const Element& x, const Element& y) {
  if (!x.numerator.defined() || !isExact(x) || !isExact(y)) return {};
  const int64_t common = x.denominator * y.denominator;
  if (op == "mul" || op == "product") {
    const auto magnitude = [](Expr e) { return static_cast<double>(std::abs(typicalValue(e))); };
    const bool fits = magnitude(x.numerator) * magnitude(y.numerator) < 0x1p50;
    return fits ? fraction(x.numerator * y.numerator, common) : Element{};
  }
  const Expr a = x.numerator * y.denominator;
  const Expr b = y.numerator * x.denominator;
  if (op == "add" || op == "sum") return fraction(a + b, common);
  if (op == "sub") return fraction(a - b, common);
  if (op == "min") return fraction(min(a, b), common);
  if (op == "max") return fraction(max(a, b), common);
  if (op == "div" || op == "mod") return divided(op, dtype, a, b);
  if (op == "eq") return flag(eq(a, b));
  if (op == "lt") return flag(a < b);
  if (op == "le") return flag(a <= b);
  if (dtype != DType::Bool) return {};
  if (op == "and") return flag(truthOf(a) && truthOf(b));
  if (op == "or") return flag(truthOf(a) || truthOf(b));
  return op == "xor" ? flag(!eq(a, b)) : Element{};
}

Element selected(const Element& condition, const Element& x, const Element& y) {
  if (!condition.numerator.defined()) return {};
  if (condition.numerator.isConst()) return condition.numerator == 0 ? y : x;
  if (!x.numerator.defined() || !y.numerator.defined() || x.denominator != y.denominator) return {};
  return {select(truthOf(condition.numerator), x.numerator, y.numerator), x.denominator};
}

}  // namespace

Element applyToElements(const Node& node, const Elements& operands) {
  if (node.is("select")) return selected(operands[0], operands[1], operands[2]);
  const auto isUsable = [](const Element& x) {
    const Expr e = x.numerator;
    return e.defined() && (!e.isConst() || (e.value() >= -kMaxSize && e.value() <= kMaxSize));
  };
  if (operands.empty() || !std::ranges::all_of(operands, isUsable)) return {};
  if (!node.is("reduce") && operands.size() == 1) return unary(node, operands[0]);
  const std::string_view op = node.is("reduce") ? nameOf(reducerOf(node)) : node.op->name.text();
  return std::accumulate(
      operands.begin() + 1, operands.end(), operands[0],
      [&](const Element& x, const Element& y) { return binary(op, node.inputs[0]->dtype(), x, y); });
}

Element elementAt(const Tensor& tensor, int64_t index) {
  if (!isFloat(tensor.dtype())) {
    const bool followed =
        tensor.dtype() == DType::Bool || tensor.dtype() == DType::I32 || tensor.dtype() == DType::I64;
    return followed ? Element{tensor.getInt(index)} : Element{};
  }
  const double scaled = tensor.getDouble(index) * kMaxDenominator;
  const bool isShort = std::fabs(scaled) < 0x1p24 && scaled == std::floor(scaled);
  return isShort ? fraction(static_cast<int64_t>(scaled), kMaxDenominator) : Element{};
}

}  // namespace kiln::frontend
