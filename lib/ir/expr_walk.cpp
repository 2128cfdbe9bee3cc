// Walks over expressions. Each visits a shared subexpression once.
#include <algorithm>
#include <unordered_set>

#include "lib/ir/index_algebra.h"
#include "lib/ir/substituter.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

bool holds(Expr e, Expr part, std::unordered_set<Expr>& seen) {
  if (e->id <= part->id || !seen.insert(e).second) return e == part;
  if (e->definition.defined()) return holds(e->definition, part, seen);
  return std::ranges::any_of(e->args, [&](Expr arg) { return holds(arg, part, seen); });
}

int64_t evaluateOp(Expr e, const std::vector<int64_t>& args) {
  const int64_t a = args[0];
  const int64_t b = args.back();
  const auto clamped = [](__int128 value) {
    return static_cast<int64_t>(std::clamp<__int128>(value, INT64_MIN, INT64_MAX));
  };
  switch (e->op) {
    case Op::Add: return clamped(__int128{a} + b);
    case Op::Mul: return clamped(__int128{a} * b);
    case Op::Div: return algebra::floorDiv(a, b);
    case Op::Mod: return algebra::floorMod(a, b);
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Eq: return a == b;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    case Op::Not: return a == 0;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Select: return a != 0 ? args[1] : b;
    default: bug("cannot evaluate {}", toString(e));
  }
}

int64_t evaluateOnce(Expr e, const std::function<int64_t(Expr)>& valueOf,
                     std::unordered_map<Expr, int64_t>& done) {
  if (e.isConst()) return e.value();
  if (e->args.empty()) return valueOf(e);
  if (const auto found = done.find(e); found != done.end()) return found->second;
  std::vector<int64_t> args;
  for (const Expr arg : e->args) args.push_back(evaluateOnce(arg, valueOf, done));
  return done[e] = evaluateOp(e, args);
}

}  // namespace

void Substituter::replace(Expr part, Expr replacement) {
  known_[part] = replacement;
  oldest_ = std::min(oldest_, part->id);
}

Expr Substituter::into(Expr e) {
  if (e->id < oldest_) return e;
  if (const auto found = known_.find(e); found != known_.end()) return found->second;
  if (e->definition.defined()) {
    const Expr definition = into(e->definition);
    return known_[e] = definition == e->definition ? e : abbreviated(definition);
  }
  if (e->args.empty()) return e;
  Exprs args;
  for (const Expr arg : e->args) args.push_back(into(arg));
  return known_[e] = withArgs(e, std::move(args));
}

Expr substitute(Expr e, const Substitution& replacements) {
  Substituter substituter;
  for (const auto& [part, replacement] : replacements) substituter.replace(part, replacement);
  return substituter.into(e);
}

void collectVariables(Expr e, std::unordered_set<Expr>& seen, Exprs& variables) {
  if (!seen.insert(e).second) return;
  if (e->op == Op::Var) variables.push_back(e);
  for (const Expr arg : e->args) collectVariables(arg, seen, variables);
}

Exprs variablesOf(Expr e) {
  std::unordered_set<Expr> seen;
  Exprs variables;
  collectVariables(e, seen, variables);
  return variables;
}

bool dependsOn(Expr e, Expr part) {
  std::unordered_set<Expr> seen;
  return holds(e, part, seen);
}

int64_t evaluate(Expr e, const std::function<int64_t(Expr)>& valueOf) {
  std::unordered_map<Expr, int64_t> done;
  const std::function<int64_t(Expr)> throughDefinitions = [&](Expr var) {
    if (!var->definition.defined()) return valueOf(var);
    return evaluateOnce(var->definition, throughDefinitions, done);
  };
  return evaluateOnce(e, throughDefinitions, done);
}

int64_t typicalValue(Expr e) {
  std::unordered_map<Expr, int64_t> done;
  return evaluateOnce(e, [](Expr var) { return var->typical; }, done);
}

}  // namespace kiln
