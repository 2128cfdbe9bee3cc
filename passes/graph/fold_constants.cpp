#include <algorithm>

#include "lib/graph/rewrite.h"
#include "lib/reference/evaluator.h"
#include "lib/support/error.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// A result may be this large whatever its inputs, or else a few times their size (as dequantizing makes it).
constexpr int64_t kFreeBytes = 1 << 18;
constexpr int64_t kMostGrowth = 16;
// A weight is folded even if it comes from next to nothing, since it has to be packed. Up to this size.
constexpr int64_t kMostWeightBytes = int64_t{1} << 30;

bool hasSymbols(const Attr& attr) {
  if (const auto* e = std::get_if<Expr>(&attr)) return !e->isConst();
  const auto* list = std::get_if<Exprs>(&attr);
  return list != nullptr && !isStatic(*list);
}

bool isFoldable(const Node& node) {
  const Pattern pattern = node.op->pattern;
  return pattern != Pattern::Constant && pattern != Pattern::Effect && node.regions.empty() &&
         node.choice.impl.empty() && !node.marks.runsAtLoad &&
         std::ranges::all_of(node.inputs, [](const Value* input) { return input->constant() != nullptr; }) &&
         std::ranges::none_of(node.attrs, [](const auto& attr) { return hasSymbols(attr.second); });
}

// The values that the weight of a conv or a matmul is made from.
ValueSet weightSources(Graph& graph) {
  return collectBackward(graph, [](const Node& node, bool isSource) {
    return node.op->weight ? Values{node.inputs[*node.op->weight]} : isSource ? node.inputs : Values{};
  });
}

bool isWorthFolding(const Node& node, bool isWeight) {
  int64_t before = 0;
  for (const Value* input : node.inputs) before += input->constant()->byteSize();
  const Expr size = node.output()->type.byteSize();
  if (node.op->fold || size.value() <= (isWeight ? kMostWeightBytes : kFreeBytes)) return true;
  return !node.is("broadcast") && size.value() / kMostGrowth <= before;
}

std::vector<Tensor> compute(const Node& node) {
  std::vector<Tensor> inputs;
  for (const Value* input : node.inputs) inputs.push_back(*input->constant());
  if (node.op->fold) return {node.op->fold(node, inputs)};
  try {
    return evaluateNode(node, inputs);
  } catch (const UserError&) {
    return {};  // An index out of range is an error only if the run comes this way.
  }
}

}  // namespace

void foldConstants(Graph& graph) {
  foldConstantsExcept(graph, [](const Node&) { return false; });
}

void foldConstantsExcept(Graph& graph, const std::function<bool(const Node&)>& keep) {
  const auto weights = weightSources(graph);
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    Vals folded;
    if (!isFoldable(node) || keep(node) || !isWorthFolding(node, weights.contains(node.output())))
      return folded;
    for (Tensor& tensor : compute(node)) folded.push_back(g.constant(std::move(tensor)));
    return folded;
  });
}

}  // namespace kiln
