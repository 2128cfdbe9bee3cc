#include "lib/graph/low_bit_ops.h"
#include "lib/graph/ops/families.h"
#include "lib/graph/packed_ops.h"

namespace kiln {
namespace {

constexpr int64_t kWordBits = 32;

Expr fromOperand(Expr value) {
  return cast(DType::F32, isFloat(value->dtype) ? value : cast(DType::I32, value));
}

void checkLowBitProduct(const Node& node) {
  const int64_t bits = node.integer("bits"), block = node.integer("block");
  requireOf(node, (bits == 2 || bits == 4 || bits == 8) && block >= 1 && block % (kWordBits / bits) == 0,
            "2, 4 or 8 bits, in blocks of whole words");
  const Value &x = *node.inputs[0], &codes = *node.inputs[1], &scales = *node.inputs[2];
  const Shape &shape = node.get<Exprs>("shape"), &stored = codes.shape(), &zeros = node.inputs[3]->shape();
  requireOf(node,
            computeType(x.dtype()) == DType::F32 && !shape.empty() && x.rank() == std::ssize(shape) &&
                withDim(x.shape(), x.rank() - 1, shape.back()) == shape &&
                isStatic({x.shape().back(), shape.back()}),
            "floats, and a weight of a fixed shape");
  const Expr blocks = ceilDiv(x.shape().back(), block);
  requireOf(node,
            codes.dtype() == DType::I32 && codes.rank() == 3 && isStatic(stored) && stored[2] != 0 &&
                stored[1] == blocks * (block / (kWordBits / bits)) &&
                stored[0] == ceilDiv(shape.back(), stored[2]),
            "panels of words that cover the weight");
  requireOf(node,
            scales.shape() == withDim(stored, 1, blocks) && (zeros == scales.shape() || zeros == Shape(3, 1)),
            "a scale and a zero point for each block");
}

Expr lowBitProductElement(const Node& node, Operands& in, const Exprs& index) {
  const LowBitWeight weight(node);
  const Expr width = node.inputs[1]->shape()[2], panel = index.back() / width, column = index.back() % width;
  const auto load = [&](int input, const Exprs& at) { return in.load(input, at); };
  const Register total = in.code.declare("total", constant(DType::F32, 0), lanesOf(index));
  in.code.loop("k", weight.depth, [&](Expr k) {
    const Expr x = in.load(0, withDim(index, std::ssize(index) - 1, k));
    const Expr word = weight.wordAt(load, panel, k, column);
    const Expr value = weight.unpack(word, k % weight.perWord, weight.levelsAt(load, panel, k, column));
    in.code.assign(total, fma(x, value, in.code.read(total)));
  });
  return in.code.read(total);
}

}  // namespace

LowBitWeight::LowBitWeight(const Node& node)
    : node(node),
      bits(node.integer("bits")),
      perWord(kWordBits / bits),
      block(node.integer("block")),
      depth(node.inputs[0]->shape().back().value()),
      columns(node.output()->shape().back().value()),
      rowAxes(node.output()->shape().begin(), node.output()->shape().end() - 1) {}

Expr LowBitWeight::rows() const { return product(rowAxes); }

Exprs LowBitWeight::indexAt(Expr row, Expr column) const { return joined(unflatten(row, rowAxes), {column}); }

LowBitWeight::Levels LowBitWeight::levelsAt(const Load& load, Expr panel, Expr k, Expr column) const {
  const Exprs index = {panel, k / block, column};
  const Expr scale = fromOperand(load(2, index));
  return {scale, -fromOperand(load(3, broadcastIndex(index, node.inputs[3]->shape()))) * scale};
}

Expr LowBitWeight::wordAt(const Load& load, Expr panel, Expr k, Expr column) const {
  return load(1, {panel, k / perWord, column});
}

Expr LowBitWeight::unpack(Expr word, Expr place, const Levels& levels) const {
  const Expr code = (word >> cast(DType::I32, place * bits)) & ((1 << bits) - 1);
  return fma(cast(DType::F32, code), levels.scale, levels.offset);
}

double LowBitWeight::bytes() const {
  return typical(node.inputs[1]->type.byteSize() + node.inputs[2]->type.byteSize() +
                 node.inputs[3]->type.byteSize());
}

OpDefs lowBitOps() {
  return {{.name = "low_bit_matmul",
           .pattern = Pattern::Anchor,
           .operands = 4,
           .infer = inferFromShapeAttr,
           .element = lowBitProductElement,
           .rules = checkLowBitProduct,
           .flops = matmulFlops,
           .weight = 1}};
}

namespace ops {

Val lowBitMatmul(Val x, Val codes, Val scales, Val zeros, int64_t bits, int64_t block) {
  const auto asPanels = [](Val rows) { return reshape(rows, joined(rows.shape(), {1})); };
  return x.builder().add(
      "low_bit_matmul", {x, asPanels(codes), asPanels(scales), asPanels(zeros)},
      {{"bits", bits}, {"block", block}, {"shape", withDim(x.shape(), x.rank() - 1, codes.dim(0))}});
}

Val withLowBitPanels(const Node& node, Val x, int64_t panel) {
  GraphBuilder& g = x.builder();
  const auto repacked = [&](int input) {
    const Val old = g.wrap(node.inputs[input]);
    const Val matrix = reshape(transpose(old, {1, 0, 2}), {old.dim(1), old.dim(0) * old.dim(2)});
    return packMatrix(sliceAxis(matrix, 1, 0, node.output()->shape().back()), panel);
  };
  const Val zeros = node.inputs[3]->type.size() == 1 ? g.wrap(node.inputs[3]) : repacked(3);
  return g.addLike(node, {x, repacked(1), repacked(2), zeros});
}

}  // namespace ops
}  // namespace kiln
