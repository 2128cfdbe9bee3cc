#include <algorithm>
#include <unordered_set>

#include "passes/loop/passes.h"

namespace kiln {
namespace {

bool isDead(const Stmt& statement, const std::unordered_set<Expr>& used) {
  bool dead = false;
  statement.match([&](const stmt::Let& s) { dead = !used.contains(s.var); },
                  [&](const stmt::Load& s) { dead = !used.contains(s.var); },
                  [&](const stmt::Read& s) { dead = !used.contains(s.var); },
                  [&](const stmt::For& s) { dead = s.body.empty(); },
                  [&](const stmt::If& s) { dead = s.then.empty() && s.otherwise.empty(); },
                  [](const auto&) {});
  return dead;
}

// Backwards, so that every use of a variable is seen before its definition.
void sweep(Block& block, std::unordered_set<Expr>& used) {
  Block kept;
  Exprs variables;
  for (auto statement = block.rbegin(); statement != block.rend(); ++statement) {
    for (Block* nested : nestedBlocksOf(*statement)) sweep(*nested, used);
    if (isDead(*statement, used)) continue;
    for (const Expr operand : operandsOf(*statement)) collectVariables(operand, used, variables);
    kept.push_back(std::move(*statement));
  }
  std::ranges::reverse(kept);
  block = std::move(kept);
}

}  // namespace

void removeDeadCode(Function& function) {
  std::unordered_set<Expr> used;
  sweep(function.body, used);
}

}  // namespace kiln
