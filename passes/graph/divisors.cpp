#include "passes/graph/divisors.h"

#include <algorithm>
#include <cmath>

#include "lib/graph/op.h"

namespace kiln {
namespace {

// Rounding errors are about 1e-6 among values near 1. Dividing by this leaves them within the bound.
constexpr double kLeastSafeValue = 0.05;
// Their squares are lost beside this.
constexpr double kLeastSafeEpsilon = 1e-7;
// Norms and activations are spelled in fewer steps.
constexpr int kDeepest = 12;

struct Bound {
  double least = -INFINITY;
  bool isLength = false;    ///< Made of a sum of squares and of constants.
  bool hasEpsilon = false;  ///< A safe one was added to those squares.
  bool isSquared = false;   ///< No root has been taken of them.
};

Bound boundOfConstant(const Tensor& tensor) {
  double least = INFINITY;
  for (int64_t i = 0; i < tensor.size(); ++i) least = std::min(least, tensor.getDouble(i));
  return {least};
}

Bound withLeast(Bound bound, double least) {
  bound.least = least;
  bound.hasEpsilon |=
      bound.isLength && least >= (bound.isSquared ? kLeastSafeEpsilon : std::sqrt(kLeastSafeEpsilon));
  return bound;
}

constexpr Bound kSquares{.least = 0, .isLength = true, .isSquared = true};

Bound boundOf(const Value* value, int depth) {
  if (const Tensor* tensor = value->constant()) return boundOfConstant(*tensor);
  const Node* node = value->producer;
  if (node == nullptr || depth == kDeepest) return {};
  if (node->is("dims") || node->is("exp")) return {0};
  if (node->is("moments")) return value == node->output(1) ? kSquares : boundOf(node->inputs[0], depth + 1);
  if (node->is("mul") && node->inputs[0] == node->inputs[1]) return kSquares;
  if (node->inputs.empty()) return {};

  const auto operand = [&](int i) { return boundOf(node->inputs[i], depth + 1); };
  if (node->op->pattern == Pattern::View || node->is("cast") || node->is("copy")) return operand(0);
  if (node->is("abs")) return {0};
  if (node->is("sqrt") || (node->is("pow") && scalarOf(node->inputs[1]) == 0.5)) {
    Bound root = operand(0);
    root.least = std::sqrt(std::max(root.least, 0.0));
    root.isSquared = false;
    return root;
  }
  if (node->is("reduce") || node->is("pool")) {
    const Bound term = operand(0);
    return term.least >= 0 && reducerOf(*node) != Reducer::Product ? term : Bound{};
  }
  if (!node->is("add") && !node->is("max") && !node->is("mul") && !node->is("div")) return {};

  const Bound a = operand(0), b = operand(1);
  const Bound& leader = a.isLength || node->is("div") ? a : b;
  if (node->is("max")) return withLeast(leader, std::max(a.least, b.least));
  if (a.least < 0 || b.least < 0) return {};
  if (node->is("add")) return withLeast(leader, a.least + b.least);
  return withLeast(leader, node->is("mul") ? a.least * b.least : 0);
}

}  // namespace

NearZero nearnessToZero(const Value* operand) {
  if (operand->constant() != nullptr) return NearZero::Never;
  const Bound bound = boundOf(operand, 0);
  if (bound.least >= kLeastSafeValue || bound.hasEpsilon) return NearZero::Never;
  return bound.isLength ? NearZero::AsLength : NearZero::Maybe;
}

}  // namespace kiln
