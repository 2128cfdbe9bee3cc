// Dense and batched matrix products. A constant right side is packed; any other is read where it lies.
#include "backends/gpu/gemm_implementation.h"
#include "backends/gpu/matrix_operand.h"

namespace kiln::gpu {
namespace {

/// How the output's axes map to the GEMM's. Where one right side serves the whole batch, that joins the rows.
struct MatmulShape {
  Shape batch, rows;
  Expr columns, depth;
  bool isPacked;

  explicit MatmulShape(const Node& node)
      : columns(node.output()->shape().back()),
        depth(node.inputs[0]->shape().back()),
        isPacked(node.is("packed_matmul")) {
    const Shape& output = node.output()->shape();
    if (isPacked || product(leadingDims(node.inputs[1]->shape(), 2)) == 1) {
      rows = leadingDims(output, 1);
    } else {
      batch = leadingDims(output, 2);
      rows = {output[output.size() - 2]};
    }
  }

  /// The output's index without its last axis.
  Exprs rowIndex(Expr matrix, Expr row) const {
    return joined(unflatten(matrix, batch), unflatten(row, rows));
  }
};

bool hasWeights(const Node& node) {
  return node.inputs[1]->constant() != nullptr && product(leadingDims(node.inputs[1]->shape(), 2)) == 1;
}

class TiledMatmul : public GemmImplementation {
 public:
  TiledMatmul(std::string name, Engine engine) : GemmImplementation(std::move(name), "matmul", engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    return Arithmetic::refusal(engine_, node.output()->dtype(), target);
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    if (!hasWeights(node)) return {};
    const Val weight = arithmeticOf(node, target).narrow(g.wrap(node.inputs[1]));
    return withWeight("packed_matmul", node, ops::packMatrix(weight, node.choice.config.at("tile_n")), 1,
                      target);
  }

  void schedule(Kernel& kernel) const override {
    const MatmulShape shape(kernel.node);
    const GemmOperand left = matrixOperand(kernel, 0, Side::Left, [&](Expr matrix, Expr row, Expr k) {
      return joined(shape.rowIndex(matrix, row), {k});
    });
    const auto store = [&](LoopBuilder& code, Expr matrix, Expr row, Expr column, Expr value, Expr mask) {
      kernel.ports.store(code, joined(shape.rowIndex(matrix, row), {column}), value, mask);
    };
    scheduleGemm(kernel,
                 {product(shape.batch), product(shape.rows), shape.columns, shape.depth, left,
                  rightOperand(kernel, shape), store},
                 arithmeticOf(kernel.node, kernel.target));
  }

 private:
  static GemmOperand rightOperand(Kernel& kernel, const MatmulShape& shape) {
    if (shape.isPacked)
      return panelsOfWeights(kernel,
                             [](Expr, Expr panel, Expr k, Expr column) { return Exprs{panel, k, column}; });
    return matrixOperand(kernel, 1, Side::Right, [&](Expr matrix, Expr column, Expr k) {
      return joined(leadingDims(shape.rowIndex(matrix, 0), 1), {k, column});
    });
  }

  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const MatmulShape shape(node);
    const Arithmetic arithmetic = arithmeticOf(node, target);
    return {typicalValue(product(shape.batch)),
            typicalValue(product(shape.rows)),
            typicalValue(shape.columns),
            typicalValue(shape.depth),
            arithmetic,
            trafficOf(node),
            runOf(node.inputs[0]),
            hasWeights(node) ? arithmetic.chunk() : runOf(node.inputs[1])};
  }
};

}  // namespace

std::unique_ptr<Implementation> tiledMatmul(std::string name, Engine engine) {
  return std::make_unique<TiledMatmul>(std::move(name), engine);
}

}  // namespace kiln::gpu
