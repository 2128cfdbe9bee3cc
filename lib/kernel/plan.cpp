#include "lib/kernel/plan.h"

#include <algorithm>

namespace kiln {

Expr threadCount() {
  static const Expr symbol = makeSymbol("threads", {1, 4096}, 4);
  return symbol;
}

Precision precisionUsedBy(const Plan& plan, const Target& target) {
  return std::ranges::any_of(plan.kernels, &KernelSummary::isRounded) ? target.precision : Precision::Fp32;
}

void walk(const Steps& steps, const std::function<void(const Step&)>& visit) {
  for (const Step& step : steps) {
    visit(step);
    if (const auto* branch = std::get_if<step::If>(&step)) {
      walk(branch->then, visit);
      walk(branch->otherwise, visit);
    } else if (const auto* loop = std::get_if<step::While>(&step)) {
      walk(loop->body, visit);
    }
  }
}

}  // namespace kiln
