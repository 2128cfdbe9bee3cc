// Attention as one op, for the targets that can compute it without storing the scores.
#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

Types inferAttention(const Node& node) {
  Shape shape = node.inputs[0]->shape();
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) {
    for (const int input : {1, 2}) {
      if (shape[axis] == 1) shape[axis] = node.inputs[input]->shape()[axis];
    }
  }
  shape.back() = node.inputs[2]->shape().back();
  return {{node.inputs[0]->dtype(), shape}};
}

Expr attentionElement(const Node& node, Operands& in, const Exprs& index) {
  const Expr query = index[index.size() - 2], keys = node.inputs[1]->shape().back();
  const auto load = [&](int input, Expr row, Expr column) {
    Exprs at(index.begin(), index.end() - 2);
    at.insert(at.end(), {row, column});
    return in.load(input, broadcastIndex(at, node.inputs[input]->shape()));
  };
  const auto reduce = [&](Reducer reducer, Expr extent, const std::function<Expr(Expr)>& term) {
    return accumulate(node, in, index, reducer, {extent}, [&](const Exprs& k) { return term(k[0]); });
  };
  const auto score = [&](Expr key) {
    const Expr product = reduce(Reducer::Sum, node.inputs[0]->shape().back(), [&](Expr k) {
      const Expr left = load(0, query, k);
      return left * load(1, k, key);
    });
    const Expr scaled = product * node.get<double>("scale");
    return node.inputs.size() > 3 ? scaled + load(3, query, key) : scaled;
  };
  const Expr largest = reduce(Reducer::Max, keys, score);
  const auto weight = [&](Expr key) { return apply(Op::Exp, {score(key) - largest}); };
  const Expr total = reduce(Reducer::Sum, keys, weight);
  return reduce(Reducer::Sum, keys, [&](Expr key) {
    const Expr share = weight(key) / total;
    return share * load(2, key, index.back());
  });
}

double attentionFlops(const Node& node) {
  const Shape& output = node.output()->shape();
  const Expr scores = product({output.begin(), output.end() - 1}) * node.inputs[1]->shape().back();
  return 2 * typical(scores) * typical(node.inputs[0]->shape().back() + output.back());
}

}  // namespace

OpDefs attentionOps() {
  return {{.name = "attention",
           .pattern = Pattern::Anchor,
           .operands = {3, 4},
           .infer = inferAttention,
           .element = attentionElement,
           .rules = [](const Node& node) { checkFactors(node, 3); },
           .flops = attentionFlops,
           .outliers = always(Outliers::MayDrop),
           .factors = 3}};
}

Val ops::attention(Val query, Val keys, Val values, double scale, Val bias) {
  Vals inputs = {query, keys, values};
  if (bias.defined()) inputs.push_back(bias);
  return query.builder().add("attention", inputs, {{"scale", scale}});
}

}  // namespace kiln
