#include "backends/gpu/codegen/expression_writer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::gpu {
namespace {

constexpr size_t kLongestInlineText = 90;
constexpr size_t kLongestHint = 24;

// Strict, so that a loop's counter can step past its last value.
bool isWide(Expr e) { return e->range.min <= INT32_MIN || e->range.max >= INT32_MAX; }

std::string_view symbolOf(Expr e) {
  const bool isLogical = e->dtype == DType::Bool;
  switch (e->op) {
    case Op::Add: return "+";
    case Op::Sub: return "-";
    case Op::Mul: return "*";
    case Op::Div: return "/";
    case Op::Mod: return "%";
    case Op::Eq: return "==";
    case Op::Lt: return "<";
    case Op::Le: return "<=";
    case Op::And: return isLogical ? "&&" : "&";
    case Op::Or: return isLogical ? "||" : "|";
    case Op::Xor: return isLogical ? "!=" : "^";
    case Op::Shl: return "<<";
    case Op::Shr: return ">>";
    default: bug("no C operator stands for {} of {}", nameOf(e->op), nameOf(e->dtype));
  }
}

/// The x of a / (exp(x) + 1). Its divisor is inexact already, so this quotient need not be IEEE's.
Expr logisticExponent(Expr e) {
  if (e->op != Op::Div || e->dtype != DType::F32 || e->args[1]->op != Op::Add) return {};
  const Exprs& terms = e->args[1]->args;
  for (const int i : {0, 1}) {
    if (terms[i]->op == Op::Exp && terms[1 - i] == constant(DType::F32, 1)) return terms[i]->args[0];
  }
  return {};
}

/// max(x * slope, x), whose operands agree in their signs and in being NaN. Any maximum will do for them.
bool isLeakyRelu(Expr e) {
  const Expr leak = e->args[0];
  return e->dtype == DType::F32 && leak->op == Op::Mul && leak->args[0] == e->args[1] &&
         leak->args[1].isConst() && leak->args[1]->floatValue > 0;
}

std::string floatLiteral(Expr e) {
  const bool isSingle = e->dtype == DType::F32;
  const auto single = static_cast<float>(e->floatValue);
  if (!std::isfinite(e->floatValue)) {
    return isSingle ? fmt::format("BITCAST(f32, {:#x}u)", std::bit_cast<uint32_t>(single))
                    : fmt::format("BITCAST(f64, {:#x}ul)", std::bit_cast<uint64_t>(e->floatValue));
  }
  std::string text = isSingle ? fmt::format("{}", single) : fmt::format("{}", e->floatValue);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return isSingle ? text + "f" : text;
}

std::string literal(Expr e) {
  if (isFloat(e->dtype)) return floatLiteral(e);
  const int64_t value = e.value();
  switch (e->dtype) {
    case DType::Bool: return value != 0 ? "true" : "false";
    case DType::U32: return fmt::format("{}u", value);
    case DType::U64: return fmt::format("{}ul", static_cast<uint64_t>(value));
    case DType::Index:
      if (!isWide(e)) return std::to_string(value);
      [[fallthrough]];
    case DType::I64:
      return value == INT64_MIN ? fmt::format("({}l - 1)", value + 1) : fmt::format("{}l", value);
    default: return fmt::format("({}){}", typeName(e->dtype), value);
  }
}

}  // namespace

std::string typeName(DType dtype) { return std::string(nameOf(dtype)); }

std::string typeNameOf(Expr e) {
  if (e->dtype == DType::Index) return isWide(e) ? "i64" : "int";
  return e->lanes == 1 ? typeName(e->dtype) : fmt::format("{}x{}", typeName(e->dtype), e->lanes);
}

ExpressionWriter::ExpressionWriter(const Block& body, std::function<void(const std::string&)> writeLine)
    : writeLine_(std::move(writeLine)) {
  walk(body, [&](const Stmt& statement) {
    for (const Expr e : operandsOf(statement)) countUses(e);
  });
}

void ExpressionWriter::countUses(Expr e) {
  if (++uses_[e] > 1) return;
  for (const Expr arg : e->args) countUses(arg);
}

// Lower case and a number at the end keep a name from a model clear of every keyword, type and macro.
std::string ExpressionWriter::freshName(std::string_view hint) {
  std::string stem = toIdentifier(hint.substr(hint.size() - std::min(hint.size(), kLongestHint)));
  std::ranges::transform(stem, stem.begin(), [](unsigned char c) { return std::tolower(c); });
  return fmt::format("{}_{}", stem, namesLike_[stem]++);
}

const std::string& ExpressionWriter::bind(Expr e, std::string name) {
  bound_.push_back(e);
  return names_[e] = std::move(name);
}

void ExpressionWriter::inScope(const std::function<void()>& body) {
  const size_t outer = bound_.size();
  body();
  for (; bound_.size() > outer; bound_.pop_back()) names_.erase(bound_.back());
}

std::string ExpressionWriter::write(Expr e) { return spell(e).text; }

std::string ExpressionWriter::operand(Expr e) {
  const auto [text, isAtom] = spell(e);
  return isAtom ? text : "(" + text + ")";
}

ExpressionWriter::Text ExpressionWriter::spell(Expr e) {
  if (const auto found = names_.find(e); found != names_.end()) return {found->second, true};
  if (e.isConst()) return {literal(e), true};
  if (e->op == Op::Var) bug("'{}' is used out of its scope", e->name);
  if (e->op == Op::Extract) return {fmt::format("{}.{}", write(e->args[0]), "xyzw"[e->intValue]), true};
  Text spelled = spellOp(e);
  if (uses_[e] <= 1 && spelled.text.size() <= kLongestInlineText) return spelled;
  const std::string& name = bind(e, freshName(e->dtype == DType::Index  ? "i"
                                              : e->dtype == DType::Bool ? "ok"
                                                                        : "t"));
  writeLine_(fmt::format("const {} {} = {};", typeNameOf(e), name, spelled.text));
  return {name, true};
}

ExpressionWriter::Text ExpressionWriter::infix(Expr e) {
  // C binds these as the tree does, so a sum of products or a chain of conditions needs no parentheses.
  const auto chains = [&](Expr arg, bool isLeft) {
    const bool isComparison = arg->op == Op::Eq || arg->op == Op::Lt || arg->op == Op::Le;
    if (e->op == Op::And && e->dtype == DType::Bool) return arg->op == Op::And || isComparison;
    return e->op == Op::Add && (arg->op == Op::Mul || (isLeft && arg->op == Op::Add));
  };
  const std::string left = chains(e->args[0], true) ? write(e->args[0]) : operand(e->args[0]);
  const std::string right = chains(e->args[1], false) ? write(e->args[1]) : operand(e->args[1]);
  return {fmt::format("{} {} {}", left, symbolOf(e), right), false};
}

ExpressionWriter::Text ExpressionWriter::call(std::string_view function, const Exprs& args) {
  return {fmt::format("{}({})", function, join(args, ", ", [&](Expr arg) { return write(arg); })), true};
}

ExpressionWriter::Text ExpressionWriter::spellOp(Expr e) {
  switch (e->op) {
    case Op::Pack: return call("make_" + typeNameOf(e), e->args);
    case Op::Cast: return spellCast(e);
    case Op::Bitcast:
      return {
          fmt::format("BITCAST({}, ({}){})", typeName(e->dtype), typeNameOf(e->args[0]), operand(e->args[0])),
          true};
    case Op::Min: return call("MIN", e->args);
    case Op::Max: return call(isLeakyRelu(e) ? "MAX_OF_ALIKE" : "MAX", e->args);
    case Op::Select: {
      // Inside `?:`, arithmetic becomes a branch, which keeps later loads from starting early.
      const auto arm = [&](Expr value) {
        if (isFloat(value->dtype)) ++uses_[value];
        return operand(value);
      };
      const std::string condition = operand(e->args[0]), ifTrue = arm(e->args[1]);
      return {fmt::format("{} ? {} : {}", condition, ifTrue, arm(e->args[2])), false};
    }
    default: break;
  }
  if (e->dtype == DType::Bool) return e->op == Op::Not ? Text{"!" + operand(e->args[0]), true} : infix(e);
  if (e->dtype == DType::Index) return spellIndexOp(e);
  if (isInteger(e->dtype)) return spellIntegerOp(e);
  if (const Expr exponent = logisticExponent(e); exponent.defined()) {
    const std::string factor = operand(e->args[0]);
    return {fmt::format("{} * logistic_of_minus({})", factor, write(exponent)), false};
  }
  switch (e->op) {
    case Op::Neg: return {"-(" + write(e->args[0]) + ")", false};
    case Op::Abs: return call("fabs", e->args);
    case Op::Round: return call("rint", e->args);
    case Op::Fma: return call("FMA", e->args);
    default: return e->op >= Op::Sqrt ? call(nameOf(e->op), e->args) : infix(e);
  }
}

ExpressionWriter::Text ExpressionWriter::spellIndexOp(Expr e) {
  const Expr a = e->args[0], b = e->args.back();
  if (e->op == Op::Div || e->op == Op::Mod) {
    const std::string dividend = operand(a);
    const std::string divisor = b->range.min > 0 ? operand(b) : fmt::format("MAX({}, 1)", write(b));
    if (a->range.min >= 0 && !isWide(a) && !isWide(b))
      return {fmt::format("{}({}, {})", e->op == Op::Div ? "DIV" : "MOD", dividend, divisor), true};
    if (a->range.min >= 0) return {fmt::format("{} {} {}", dividend, symbolOf(e), divisor), false};
    return {fmt::format("{}({}, {})", e->op == Op::Div ? "FLOOR_DIV" : "FLOOR_MOD", dividend, divisor), true};
  }
  if (!isWide(e)) return infix(e);
  // A value of a wide range may still be spelled with narrow operands alone, as in MIN or `?:`.
  const std::string left = operand(a);
  return {fmt::format("{}{} {} {}", names_.contains(a) && isWide(a) ? "" : "(i64)", left, symbolOf(e),
                      operand(b)),
          false};
}

// Signed overflow is undefined in C, and small types widen to int, so this goes through an unsigned type.
ExpressionWriter::Text ExpressionWriter::spellIntegerOp(Expr e) {
  const std::string type = typeName(e->dtype);
  const std::string modular = bytesOf(e->dtype) == 8 ? "u64" : "u32";
  const std::string a = operand(e->args[0]);
  const std::string wrapping = type == modular ? a : fmt::format("({}){}", modular, a);
  std::string text;
  switch (e->op) {
    case Op::Not: text = "~" + a; break;
    case Op::Neg: text = "0 - " + wrapping; break;
    case Op::Abs: text = fmt::format("{} < 0 ? 0 - {} : {}", a, wrapping, wrapping); break;
    case Op::Fma: {
      const std::string factor = operand(e->args[1]);
      text = fmt::format("{} * {} + {}", wrapping, factor, operand(e->args[2]));
      break;
    }
    default: {
      const bool mayOverflow = e->op == Op::Add || e->op == Op::Sub || e->op == Op::Mul || e->op == Op::Shl;
      text = fmt::format("{} {} {}", mayOverflow ? wrapping : a, symbolOf(e), operand(e->args[1]));
    }
  }
  return {fmt::format("({})({})", type, text), true};
}

ExpressionWriter::Text ExpressionWriter::spellCast(Expr e) {
  const Expr x = e->args[0];
  if (isNarrowFloat(e->dtype) || isNarrowFloat(x->dtype))
    return call(typeName(x->dtype) + "_to_" + typeName(e->dtype), {x});
  if (e->dtype == DType::Bool) return {operand(x) + " != 0", false};
  return {fmt::format("({}){}", typeNameOf(e), operand(x)), true};
}

}  // namespace kiln::gpu
