// Matrix products, Einsum and determinants.
#include <cmath>

#include "lib/onnx/ops/einsum.h"
#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

// One step of Gaussian elimination with partial pivoting, on [batch, n, n]. Returns the new matrices, and the
// factor that the step adds to the determinant.
std::pair<Val, Val> eliminateColumn(Val matrices, Expr step) {
  GraphBuilder& g = matrices.builder();
  const Val row = positions(g, matrices.dim(1), 1, 3);
  const Val current = number(g, step);
  const Val best =
      argReduce(select(row < current, -1, abs(sliceAxis(matrices, 2, step, 1))), 1, Reducer::Max, false);
  const Val source = select(eq(row, current), best, select(eq(row, best), current, row));
  const Val swapped = takeAlong(matrices, broadcast(source, matrices.shape()), 1);
  const Val pivotRow = sliceAxis(swapped, 1, step, 1);
  const Val pivot = sliceAxis(pivotRow, 2, step, 1);
  const Val multiples = select((row > current) & !eq(pivot, 0), sliceAxis(swapped, 2, step, 1) / pivot, 0);
  return {swapped - multiples * pivotRow, select(eq(best, current), pivot, -pivot)};
}

Outputs det(Call& call) {
  const Val x = call.inputOfRank(0, 2);
  const Expr n = x.dim(-1);
  const Shape batch = dimsOf(x, 0, x.rank() - 2);
  const Val matrices =
      reshape(promoted(expectShape(x, joined(batch, {n, n}), "the input")), {product(batch), n, n});
  const Vals start = {matrices, filled(call.g, matrices.dtype(), {product(batch), 1, 1}, 1)};
  const Vals end = repeat(call.scope.region(), n, start, [](Region&, Expr step, const Vals& state) {
    const auto [reduced, factor] = eliminateColumn(state[0], step);
    return Vals{reduced, state[1] * factor};
  });
  return cast(reshape(end[1], batch), x.dtype());
}

Outputs groupedMatMul(Call& call) {
  const Val groups = call.input(2, 2);
  const Val weights = take(call.input(1, 3), groups, 0);
  const Val rows = unsqueeze(unsqueeze(call.input(0, 2), 1), 1);
  const Val y = squeeze(matmul(rows, call.flag("transB") ? swapLastAxes(weights) : weights), {2});
  return call.has(3) ? y + take(call.input(3, 2), groups, 0) : y;
}

}  // namespace

Val scaled(Val x, double factor) {
  if (factor == 1) return x;
  return isFloat(x.dtype()) || factor == std::floor(factor) ? x * factor
                                                            : cast(cast(x, DType::F64) * factor, x.dtype());
}

Val gemmProduct(Call& call, Val a, Val b) {
  if (call.flag("transA") && a.rank() > 1) a = swapLastAxes(a);
  return scaled(multiplyMatrices(a, call.flag("transB") ? swapLastAxes(b) : b), call.real("alpha", 1));
}

Val gemm(Call& call) {
  if (call.opset < 7) call.ignore("broadcast");
  const Val a = call.opset < 29 ? call.input(0, 2) : call.inputOfRank(0, 1);
  const Val product = gemmProduct(call, a, call.input(1, 2));
  const double beta = call.real("beta", 1);
  if (!call.has(2) || beta == 0) return product;
  return expectShape(product + scaled(call.inputOfRank(2, 0, a.rank()), beta), product.shape(),
                     "the sum with C");
}

Val multiplyMatrices(Val a, Val b) {
  if (a.rank() == 0 || b.rank() == 0)
    fail("cannot multiply {} by {}", toString(a.shape()), toString(b.shape()));
  Val product = matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) product = squeeze(product, {product.rank() - 2});
  return b.rank() == 1 ? squeeze(product, {product.rank() - 1}) : product;
}

OnnxOps matrixOps() {
  return {
      {"Det", 11, det},
      {"Einsum", 12, [](Call& call) { return einsum(call.text("equation"), call.inputs()); }},
      {"Gemm", 1, gemm},
      {"GroupedMatMul", 29, groupedMatMul, "It copies each chosen matrix, so it suits few rows."},
      {"MatMul", 1, [](Call& call) { return multiplyMatrices(call.input(0), call.input(1)); }},
  };
}

}  // namespace kiln::frontend
