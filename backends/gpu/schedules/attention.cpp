#include "backends/gpu/schedules/attention.h"

#include <fmt/core.h>

#include <cmath>

#include "backends/gpu/schedules/gemm_costs.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

Shape gridOf(const Node& node, const Config& config) {
  const Shape& output = node.output()->shape();
  return {product(leadingDims(output, 2)), ceilDiv(output.end()[-2], config.at("queries")),
          ceilDiv(output.back(), columnsOfBlock(node, 1))};
}

/// The largest distance from a query to a later key that the mask leaves, if it is a constant with a row for
/// each query. It is 0 for a causal mask.
std::optional<int64_t> lookaheadOf(const Node& node) {
  const Tensor* mask = node.inputs.size() > 3 ? node.inputs[3]->constant() : nullptr;
  if (mask == nullptr || mask->shape().size() < 2) return std::nullopt;
  const int64_t queries = mask->shape().end()[-2], keys = mask->shape().back();
  if (node.inputs[0]->shape().end()[-2] != queries || node.inputs[1]->shape().back() != keys)
    return std::nullopt;
  int64_t lookahead = 0;
  for (int64_t i = 0; i < mask->size(); ++i) {
    if (mask->getDouble(i) != -INFINITY) lookahead = std::max(lookahead, i % keys - i / keys % queries);
  }
  return lookahead;
}

}  // namespace

Expr QueryBlock::visibleKeyTiles() const {
  const bool isLimited = kernel.node.attrs.contains("lookahead");
  const Expr keys =
      isLimited ? min(keyCount(), firstQuery + kernel.knob("queries") + kernel.node.integer("lookahead"))
                : keyCount();
  return ceilDiv(keys, kernel.knob("keys"));
}

GemmOperand QueryBlock::operand(int input) const {
  const bool isLeft = input == 0;
  return matrixOperand(kernel, input, isLeft ? Side::Left : Side::Right, [=, this](Expr, Expr outer, Expr k) {
    return joined(head, isLeft ? Exprs{outer, k} : Exprs{k, outer});
  });
}

Expr QueryBlock::score(Expr row, Expr key, Expr product) const {
  const Expr query = firstQuery + row;
  Expr value = product * kernel.node.get<double>("scale");
  if (kernel.node.inputs.size() > 3) {
    const Exprs index = broadcastIndex(joined(head, {query, key}), kernel.node.inputs[3]->shape());
    value = value + kernel.ports.load(code, 3, index, query < queryCount() && key < keyCount());
  }
  return code.let("score", select(key < keyCount(), value, -INFINITY));
}

void QueryBlock::store(Expr row, Expr column, Expr value) const {
  const Expr query = firstQuery + row;
  kernel.ports.store(code, joined(head, {query, firstColumn + column}), value,
                     query < queryCount() && firstColumn + column < extent(2, 1));
}

std::string AttentionImplementation::refusal(const Node& node, const Target& target) const {
  constexpr int64_t kLargestHead = 512;  // A larger one would have its scores computed too often.
  for (const int input : {0, 2}) {
    const int64_t head = node.inputs[input]->shape().back().asInt().value_or(0);
    if (head < 1 || head > kLargestHead)
      return fmt::format("the head size must be fixed, and at most {}", kLargestHead);
  }
  return configs(node, target).empty() ? "its tiles do not fit in shared memory" : "";
}

Val AttentionImplementation::alter(GraphBuilder& g, const Node& node, const Target&) const {
  const std::optional<int64_t> lookahead = lookaheadOf(node);
  if (!lookahead) return {};
  const Val limited = g.addLike(node, g.wrap(node.inputs));
  limited->producer->attrs["lookahead"] = *lookahead;
  return limited;
}

double AttentionImplementation::productSeconds(const Node& node, const Config& config,
                                               const GemmTiling& scores, const GemmTiling& output,
                                               const Target& target) {
  const int64_t blocks = typicalValue(product(gridOf(node, config))),
                keys = typicalValue(node.inputs[1]->shape().back());
  // Over all its key tiles, each product is as much work as a GEMM of that depth.
  const auto along = [&](const GemmTiling& t, int64_t depth) {
    const int64_t run = t.arithmetic.chunk();
    return costOf({blocks, t.tileM, t.tileN, depth, t.arithmetic, {}, run, run}, t, target);
  };
  LaunchCost both = along(output, keys);
  both.work.add(
      along(scores, divideUp(keys, config.at("keys")) * paddedHead(node.inputs[0], scores.tileK)).work);
  return secondsOf(both, target);
}

void AttentionImplementation::forEachBlock(Kernel& kernel, int threads,
                                           const std::function<void(const QueryBlock&)>& body) {
  const Shape grid = gridOf(kernel.node, kernel.node.choice.config);
  kernel.stage("attention", product(grid), threads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Exprs at = splitCounter(code, block, grid, {"head", "query_tile", "column_tile"});
    const Exprs head = unflatten(at[0], leadingDims(kernel.node.output()->shape(), 2));
    body(
        {kernel, code, thread, head, at[1] * kernel.knob("queries"), at[2] * columnsOfBlock(kernel.node, 1)});
  });
}

}  // namespace kiln::gpu
