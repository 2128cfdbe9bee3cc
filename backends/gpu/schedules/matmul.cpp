// Dense and batched matrix products, as the GEMM. Where one right side serves the whole batch, the batch
// joins the rows. A constant right side is packed into panels, and so is one of bytes, if need be by a kernel
// of its own. Any other is read where it lies, transposed or not.
#include "backends/gpu/schedules/gemm_implementation.h"
#include "backends/gpu/schedules/matrix_operand.h"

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
    if (product(leadingDims(node.inputs[1]->shape(), isPacked ? 3 : 2)) == 1) {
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

bool needsPacking(const Node& node) {
  if (isIntegerProduct(node)) return true;
  return node.inputs[1]->constant() != nullptr && product(leadingDims(node.inputs[1]->shape(), 2)) == 1;
}

class TiledMatmul : public GemmImplementation {
 public:
  using GemmImplementation::GemmImplementation;

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    if (!needsPacking(node)) return {};
    const Arithmetic arithmetic = arithmeticOf(node, target);
    const Val panels =
        ops::packMatrix(g.wrap(node.inputs[1]), node.choice.config.at("tile_n"), arithmetic.depth());
    return withPanels("packed_matmul", node, panels, target);
  }

  void schedule(Kernel& kernel) const override {
    const MatmulShape shape(kernel.node);
    const Arithmetic arithmetic = arithmeticOf(kernel.node, kernel.target);
    const auto store = [&](LoopBuilder& code, Expr matrix, Expr row, Expr column, Expr value, Expr mask) {
      return Stored{kernel.ports.store(code, joined(shape.rowIndex(matrix, row), {column}), value, mask),
                    mask};
    };
    scheduleGemm(kernel,
                 {{product(shape.batch), product(shape.rows), shape.columns, store},
                  ceilDiv(shape.depth, arithmetic.depth()),
                  leftOperand(kernel, shape, arithmetic),
                  rightOperand(kernel, shape, arithmetic)},
                 arithmetic);
  }

 private:
  /// Words always run along k, so bytes that lie the other way are gathered.
  static int64_t leftRun(const Node& node, Arithmetic arithmetic) {
    return arithmetic.isInteger() && isTransposed(node.inputs[0]) ? 1 : arithmetic.run(runOf(node.inputs[0]));
  }

  static GemmOperand leftOperand(Kernel& kernel, const MatmulShape& shape, Arithmetic arithmetic) {
    const auto index = [&shape](Expr matrix, Expr row, Expr k) {
      return joined(shape.rowIndex(matrix, row), {k});
    };
    if (!arithmetic.isInteger()) return matrixOperand(kernel, 0, Side::Left, index);
    const auto load = [=, &kernel](LoopBuilder& code, Expr matrix, Expr row, Expr k, Expr lane, Expr mask) {
      const Expr byte = k * arithmetic.depth() + arithmetic.elementLanes(lane);
      if (shape.depth % arithmetic.depth() != 0) mask = mask && byte < shape.depth;
      const Exprs at = broadcastIndex(index(matrix, row, byte), kernel.node.inputs[0]->shape());
      return arithmetic.joined(kernel.ports.load(code, 0, at, mask), lane);
    };
    return {true, leftRun(kernel.node, arithmetic), load};
  }

  static GemmOperand rightOperand(Kernel& kernel, const MatmulShape& shape, Arithmetic arithmetic) {
    if (shape.isPacked) {
      return panelsOfWeights(kernel, arithmetic, [&](Expr matrix, Expr panel, Expr k, Expr column) {
        return broadcastIndex(joined(leadingDims(shape.rowIndex(matrix, 0), 1), {panel, k, column}),
                              kernel.node.inputs[1]->shape());
      });
    }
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
            typicalValue(ceilDiv(shape.depth, arithmetic.depth())),
            arithmetic,
            trafficOf(node, target),
            leftRun(node, arithmetic),
            needsPacking(node) ? arithmetic.chunk() : runOf(node.inputs[1])};
  }
};

}  // namespace

std::unique_ptr<Implementation> tiledMatmul(std::string name, OpName op, Engine engine) {
  return std::make_unique<TiledMatmul>(std::move(name), op, engine);
}

}  // namespace kiln::gpu
