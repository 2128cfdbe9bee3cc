// A matrix product as a contraction. A constant matrix on the right is packed at compile time, and all the
// left's leading axes count as rows. Any other is packed a panel at a time as the product runs, or if it is
// of integers, by a kernel of its own.
#include "backends/cpu/schedules/contraction.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"

namespace kiln::cpu {
namespace {

bool isOneMatrix(const Node& node) {
  const Shape& right = node.inputs[1]->shape();
  return node.is("packed_matmul") ? right.size() == 3 : product({right.begin(), right.end() - 2}) == 1;
}

bool isPacked(const Node& node) {
  return node.is("packed_matmul") || isIntegerProduct(node) ||
         (node.inputs[1]->constant() != nullptr && isOneMatrix(node));
}

class MatmulContraction : public Contraction {
 public:
  MatmulContraction(const Node& node, std::optional<DType> roundedTo) : node_(node) {
    operand = roundedTo;
    const Shape& shape = node.output()->shape();
    leftIsBytes = isIntegerProduct(node);
    rightIsPacked = isPacked(node);
    const auto firstRowAxis = rightIsPacked && isOneMatrix(node) ? shape.begin() : shape.end() - 2;
    batch.assign(shape.begin(), firstRowAxis);
    rowAxes_.assign(firstRowAxis, shape.end() - 1);
    rows = product(rowAxes_);
    columns = shape.back();
    channels = node.inputs[0]->shape().back();
  }

  Element left(const Exprs& matrix, Expr row, const Exprs&, Expr channel) const override {
    return {broadcastIndex(output(matrix, row, channel), node_.inputs[0]->shape())};
  }

  Exprs right(const Exprs& matrix, Expr panel, Expr k, Expr column) const override {
    Exprs index = matrix;
    if (rightIsPacked) index.push_back(panel);
    index.insert(index.end(), {k, column});
    return broadcastIndex(index, node_.inputs[1]->shape());
  }

  Exprs output(const Exprs& matrix, Expr row, Expr column) const override {
    Exprs index = matrix;
    for (const Expr position : unflatten(row, rowAxes_)) index.push_back(position);
    index.push_back(column);
    return index;
  }

 private:
  const Node& node_;
  Shape rowAxes_;
};

class PackedMatmul : public ContractionImplementation {
 public:
  using ContractionImplementation::ContractionImplementation;

  std::string refusal(const Node& node, const Target& target) const override {
    return operand_ && !isPacked(node) ? "the right operand is not one constant matrix"
                                       : refuseArithmetic(node, target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    if (!isPacked(node)) return {};
    const TileShape tile = TileShape::of(node.choice.config, target);
    const auto problem = contractionOf(node, false);
    const Val matrix = g.wrap(node.inputs[1]);
    const auto pack = [&](Val right, int64_t depth) {
      return ops::packMatrix(problem->padded(right, right.rank() - 2, *tile.dot), tile.columns(), depth);
    };
    if (operand_) {
      const auto [even, gains] = withEvenChannels(matrix, {matrix.rank() - 1});
      const auto [operands, steps] = problem->rounding().roundColumns(pack(even, 1), tile.dot->depth);
      return withRoundedWeight("packed_matmul", node, operands, ops::reshape(gains, {matrix.dim(-2)}), steps);
    }
    Val weight = pack(matrix, tile.dot->depth);
    if (isIntegerProduct(node)) weight = ops::cast(weight, tile.dot->right);
    return ops::withoutZeroPoint(ops::withPreparedWeight("packed_matmul", node, weight), node,
                                 tile.dot->left);
  }

  Prologue prologue(const Node& node, int input) const override {
    return input == 0 || !isPacked(node) ? Prologue::Elementwise : Prologue::Views;
  }

 private:
  std::unique_ptr<Contraction> contractionOf(const Node& node, bool) const override {
    return std::make_unique<MatmulContraction>(node, operand_);
  }
};

}  // namespace

std::unique_ptr<Implementation> packedMatmul(std::string name, OpName op, std::optional<DType> operand) {
  return std::make_unique<PackedMatmul>(std::move(name), op, operand);
}

}  // namespace kiln::cpu
