// Expressions as infix text.
#include <algorithm>
#include <array>

#include "lib/ir/expr.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

struct Spelling {
  std::string_view name;
  std::string_view infix;
  int precedence = 0;
};

// In the order of Op.
constexpr std::array<Spelling, 41> kSpellings = {{
    {"const"},       {"var"},         {"lane"},       {"add", "+", 5}, {"sub", "-", 5}, {"mul", "*", 6},
    {"div", "/", 6}, {"mod", "%", 6}, {"min"},        {"max"},         {"fma"},         {"neg"},
    {"abs"},         {"eq", "==", 3}, {"lt", "<", 3}, {"le", "<=", 3}, {"not"},         {"and", "&", 2},
    {"or", "|", 1},  {"xor"},         {"shl"},        {"shr"},         {"select"},      {"cast"},
    {"bitcast"},     {"sqrt"},        {"floor"},      {"ceil"},        {"round"},       {"exp"},
    {"log"},         {"sin"},         {"cos"},        {"atan"},        {"tanh"},        {"erf"},
    {"pow"},         {"fmod"},        {"pack"},       {"extract"},     {"rotate"},
}};
static_assert(kSpellings.size() == static_cast<size_t>(Op::Rotate) + 1);

std::string constantText(Expr e) {
  if (e->dtype == DType::Bool) return e.value() != 0 ? "true" : "false";
  if (e->dtype == DType::Index) return std::to_string(e.value());
  if (e->dtype == DType::F32) return fmt::format("{}f", static_cast<float>(e->floatValue));
  if (e->dtype == DType::F64) return fmt::format("f64({})", e->floatValue);
  return fmt::format("{}({})", nameOf(e->dtype), e.value());
}

std::string nameOfAbbreviation(Expr symbol) {
  constexpr size_t kShown = 4;
  std::unordered_set<Expr> seen;
  Exprs symbols = {symbol};
  for (size_t i = 0; i < symbols.size(); ++i) {
    if (symbols[i]->definition.defined()) collectVariables(symbols[i]->definition, seen, symbols);
  }
  std::erase_if(symbols, [](Expr each) { return each->definition.defined(); });
  std::ranges::sort(symbols, {}, [](Expr each) { return each->id; });
  const bool isCut = symbols.size() > kShown;
  if (isCut) symbols.resize(kShown - 1);
  return fmt::format("f({}{})", join(symbols, ", ", [](Expr each) { return each->name; }),
                     isCut ? ", ..." : "");
}

std::string text(Expr e, int context, const std::function<std::string(Expr)>& nameOfVar) {
  if (e.isConst()) return constantText(e);
  if (e->op == Op::Var && nameOfVar) return nameOfVar(e);
  if (e->op == Op::Var) return e->definition.defined() ? nameOfAbbreviation(e) : e->name;
  if (e->op == Op::Lane) return fmt::format("lane({})", e->lanes);
  const Spelling& spelling = kSpellings[static_cast<size_t>(e->op)];
  if (!spelling.infix.empty()) {
    const bool subtracts =
        e->op == Op::Add && e->dtype == DType::Index && e->args[1].isConst() && e->args[1].value() < 0;
    const std::string infix = fmt::format(
        "{} {} {}", text(e->args[0], spelling.precedence, nameOfVar), subtracts ? "-" : spelling.infix,
        text(subtracts ? -e->args[1] : e->args[1], spelling.precedence + 1, nameOfVar));
    return spelling.precedence < context ? "(" + infix + ")" : infix;
  }
  const std::string args = join(e->args, ", ", [&](Expr arg) { return text(arg, 0, nameOfVar); });
  if (e->op == Op::Cast) return fmt::format("{}({})", nameOf(e->dtype), args);
  if (e->op == Op::Bitcast) return fmt::format("bitcast<{}>({})", nameOf(e->dtype), args);
  if (e->op == Op::Extract || e->op == Op::Rotate)
    return fmt::format("{}({}, {})", spelling.name, args, e->intValue);
  return fmt::format("{}({})", spelling.name, args);
}

}  // namespace

std::string_view nameOf(Op op) { return kSpellings[static_cast<size_t>(op)].name; }

std::string toString(Expr e, const std::function<std::string(Expr)>& nameOf) { return text(e, 0, nameOf); }

}  // namespace kiln
