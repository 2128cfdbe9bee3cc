#include <numeric>

#include "lib/kernel/fallback/plain_sums.h"

namespace kiln {

PlainWeights::PlainWeights(Kernel& kernel) : ports_(kernel.ports), node_(kernel.node) {
  lanes = std::max(kernel.traits.vectorBytes / bytesOf(computeType(node_.output()->dtype())), 1);
  if (node_.is("sparse_product") || areRecovered())
    lanes = std::gcd(lanes, static_cast<int>(node_.inputs[1]->shape().back().value()));
}

bool PlainWeights::areRecovered() const {
  return std::ssize(node_.inputs) > ownOperandCount(node_) + kTermFactors;
}

bool PlainWeights::areMaskedByChannel() const {
  const Shape& mask = node_.inputs[ownOperandCount(node_) + kTapMask]->shape();
  return !mask.empty() && mask[1] != 1;
}

Expr PlainWeights::load(LoopBuilder& code, FallbackOperand operand, const Exprs& index, Expr mask) const {
  const int input = ownOperandCount(node_) + operand;
  return ports_.operands(code)->load(input, broadcastIndex(index, node_.inputs[input]->shape()), mask);
}

Expr PlainWeights::isReal(LoopBuilder& code, const Exprs& place, Expr hasOutput) const {
  return load(code, kTapMask, place, hasOutput);
}

Expr PlainWeights::at(LoopBuilder& code, const Exprs& place, Expr hasOutput) const {
  if (!areRecovered()) return load(code, kPlainWeight, place, hasOutput);
  const Expr panel = node_.inputs[1]->shape().back();
  const auto number = [&](FallbackOperand table, const Exprs& index) {
    return cast(DType::Index, load(code, table, index));
  };
  const Expr column = place[2] - laneIndex(lanes), first = number(kFirstTerms, {place[0]});
  const Register sum = code.declare("recovered", constant(DType::F32, 0), lanes);
  const Register size = code.declare("size", constant(DType::F32, 0), lanes);
  const Expr terms = code.let("terms", max(number(kFirstTerms, {place[0] + 1}) - first, 0));
  code.loop("term", terms, [&](Expr i) {
    const Exprs point = {column / panel, number(kTermPlaces, {first + i, 0}),
                         number(kTermPlaces, {first + i, 1}) + place[1], column % panel + laneIndex(lanes)};
    const Expr term = load(code, kTermFactors, {first + i}) * ports_.load(code, 1, point, hasOutput);
    code.assign(sum, code.read(sum) + term);
    code.assign(size, code.read(size) + apply(Op::Abs, {term}));
  });
  // What is left within the rounding of the terms was a zero, which no outlier may get past.
  constexpr double kRounding = 0x1p-22;
  const Expr weight = code.read(sum);
  return select(apply(Op::Abs, {weight}) < code.read(size) * kRounding, 0, weight);
}

}  // namespace kiln
