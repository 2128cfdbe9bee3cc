// Contractions whose weights come prepared, and the preparing.
#include <algorithm>
#include <utility>

#include "lib/graph/integer_ops.h"
#include "lib/graph/ops/families.h"
#include "lib/graph/packed_ops.h"

namespace kiln {
namespace {

void checkWeightTransform(const Node& node) {
  const int64_t axes = node.inputs[0]->rank() - 2;
  requireOf(node,
            isStatic(node.inputs[0]->shape()) && node.integer("panel") >= 1 &&
                lengthOf<Ints>(node, "tile") == axes && lengthOf<Ints>(node, "strides") == axes,
            "a fixed weight, a panel, and a tile and a stride for each spatial axis");
  const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
  requireOf(node, std::ranges::any_of(tiling.axes, &WinogradAxis::isTransformed), "an axis to transform");
  for (const WinogradAxis& axis : tiling.axes)
    requireOf(node, axis.filter >= 1 && axis.exists(), "a tile that Winograd has");
}

Types inferWeightTransform(const Node& node) {
  const Shape& weight = node.inputs[0]->shape();
  const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
  const int64_t panel = node.integer("panel");
  return {{node.inputs[0]->dtype(),
           {ceilDiv(weight[0], panel), elementCount(tiling.points()), weight[1] * elementCount(tiling.taps()),
            panel}}};
}

Expr weightCoefficient(const WinogradAxis& axis, Expr point, int64_t tap, DType dtype) {
  const Matrix& matrix = axis.matrices(dtype).weight;
  Expr coefficient = constant(dtype, 0);
  for (int64_t p = 0; p < axis.points(); ++p)
    coefficient = select(eq(point, p), constant(dtype, matrix[p][tap]), coefficient);
  return coefficient;
}

// `values` lie row-major in `extents`, which gain an entry along `axis` for each row of `matrix`.
Exprs transformAlong(const Exprs& values, Shape& extents, size_t axis, const std::vector<Exprs>& matrix) {
  const Shape before = std::exchange(extents, withDim(extents, axis, matrix.size()));
  Exprs results;
  for (int64_t i = 0; i < product(extents).value(); ++i) {
    const Exprs place = unflatten(i, extents);
    Expr sum;
    for (int64_t tap = 0; tap < before[axis].value(); ++tap) {
      const Expr factor = matrix[place[axis].value()][tap];
      const Expr value = values[flatten(withDim(place, axis, tap), before).value()];
      if (factor != constant(factor->dtype, 0))
        sum = sum.defined() ? fma(factor, value, sum) : factor * value;
    }
    results.push_back(sum.defined() ? sum : constant(values[0]->dtype, 0));
  }
  return results;
}

// For a weight that is an input, or is transformed at load; constant folding has a routine of its own. The
// points of the first transformed axis are a loop, which keeps the code short.
void weightTransformProcedure(const Node& node, Procedure& procedure) {
  const Shape &weight = node.inputs[0]->shape(), &result = node.output()->shape();
  const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
  const DType stored = computeType(node.output()->dtype());
  const DType dtype = node.attrs.contains("sums") ? node.get<DType>("sums") : stored;
  const size_t outer = std::ranges::find_if(tiling.axes, &WinogradAxis::isTransformed) - tiling.axes.begin();
  Shape summed;
  for (const WinogradAxis& axis : tiling.axes) summed.emplace_back(axis.filter / axis.taps());

  procedure.forEachVector({result[0], result[2], result[3]}, [&](Procedure::Task& task, const Exprs& index) {
    const Expr channel = index[0] * result[3] + index[2];
    const Exprs ownTap = unflatten(index[1] / weight[1], toShape(tiling.taps()));
    Exprs filter;
    for (int64_t i = 0; i < product(summed).value(); ++i) {
      Exprs tap = unflatten(i, summed);
      std::ranges::transform(tap, ownTap, tap.begin(), std::plus());
      const Expr value = task.load(0, joined({channel, index[1] % weight[1]}, tap), channel < weight[0]);
      filter.push_back(task.code.let("tap", cast(dtype, select(channel < weight[0], value, 0))));
    }
    task.code.loop("point", tiling.axes[outer].points(), [&](Expr outerPoint) {
      Exprs values = filter;
      Shape extents = summed;
      for (size_t axis = outer; axis < extents.size(); ++axis) {
        const WinogradAxis& along = tiling.axes[axis];
        if (!along.isTransformed()) continue;
        std::vector<Exprs> matrix(axis == outer ? 1 : along.points());
        for (size_t point = 0; point < matrix.size(); ++point) {
          for (int64_t tap = 0; tap < along.filter; ++tap)
            matrix[point].push_back(weightCoefficient(along, axis == outer ? outerPoint : point, tap, dtype));
        }
        values = transformAlong(values, extents, axis, matrix);
      }
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const Expr point = outerPoint * std::ssize(values) + i;
        task.writeOutput({index[0], point, index[1], index[2]}, cast(stored, values[i]));
      }
    });
  });
}

Types inferPackedProduct(const Node& node) { return {{sumTypeOf(node), node.get<Exprs>("shape")}}; }

// Pads `axis` with zeros to a multiple of `panel`, and splits it into [panels, panel].
Val cutIntoPanels(Val x, int axis, int64_t panel) {
  Exprs after(x.rank(), 0);
  after[axis] = roundUp(x.dim(axis), panel) - x.dim(axis);
  Shape shape = x.shape();
  shape[axis] = panel;
  shape.insert(shape.begin() + axis, ceilDiv(x.dim(axis), panel));
  return ops::reshape(ops::pad(x, x.builder().scalar(x.dtype(), 0), Exprs(x.rank(), 0), after), shape);
}

// An integer product has its zero point as a third operand. One of rounded floats has its gains and steps.
OpDef packedProduct(OpName name, bool isConv, Response toWeight = Response::Smooth) {
  return {.name = name,
          .pattern = Pattern::Anchor,
          .operands = {2, 4},
          .infer = inferPackedProduct,
          .rules = isConv ? checkConvWindow : nullptr,
          .flops = isConv ? convFlops : matmulFlops,
          .weight = 1,
          .response = [=](const Node&, int operand) { return operand == 1 ? toWeight : Response::Smooth; },
          .inputBox = isConv ? boxUnderWindow : nullptr};
}

double sparseFlops(const Node& node) {
  return 2 * typical(node.output()->type.size()) *
         typical(node.inputs[0]->shape()[node.integer("channel_axis")]);
}

}  // namespace

OpDefs packedOps() {
  return {
      {.name = "winograd_weight_transform",
       .pattern = Pattern::Procedure,
       .operands = 1,
       .infer = inferWeightTransform,
       .procedure = weightTransformProcedure,
       .rules = checkWeightTransform,
       .fold = transformWinogradWeight},
      // The output transform cancels large terms, and leaves their rounding.
      packedProduct("winograd_conv", /*isConv=*/true, /*toWeight=*/Response::Magnifies),
      packedProduct("packed_conv", /*isConv=*/true),
      packedProduct("packed_matmul", /*isConv=*/false),
      // Inputs: x; the blocks [count, panel]; their input channels; each panel's first block, then the count.
      {.name = "sparse_product",
       .pattern = Pattern::Anchor,
       .operands = 4,
       .infer = inferFromShapeAttr,
       .flops = sparseFlops,
       .weight = 1},
  };
}

namespace ops {

Val packConvWeight(Val weight, int64_t groups, int64_t panel, int64_t depth) {
  const Expr taps = product({weight.shape().begin() + 2, weight.shape().end()});
  const Val grouped = reshape(weight, {groups, weight.dim(0) / groups, weight.dim(1), taps});
  const Val cut = cutIntoPanels(cutIntoPanels(grouped, 2, depth), 1, panel);
  return copy(
      reshape(transpose(cut, {0, 1, 5, 3, 2, 4}), {groups, cut.dim(1), taps * cut.dim(3), panel * depth}));
}

Val packMatrix(Val matrix, int64_t panel, int64_t depth) {
  Shape shape(matrix.shape().begin(), matrix.shape().end() - 2);
  const Val stack = reshape(matrix, {product(shape), matrix.dim(-2), matrix.dim(-1)});
  const Val cut = cutIntoPanels(cutIntoPanels(stack, 2, panel), 1, depth);
  if (stack.dim(0) == 1) shape.clear();
  shape.insert(shape.end(), {cut.dim(3), cut.dim(1), panel * depth});
  return copy(reshape(transpose(cut, {0, 3, 1, 4, 2}), shape));
}

Val interleaveRows(Val panels, int64_t depth) {
  Shape shape = panels.shape();
  shape.end()[-2] = shape.end()[-2] / depth;
  shape.back() = shape.back() * depth;
  const Val groups = reshape(panels, {product({shape.begin(), shape.end() - 1}), depth, panels.dim(-1)});
  return copy(reshape(transpose(groups, {0, 2, 1}), shape));
}

Val winogradWeightTransform(Val weight, Ints tile, Ints strides, int64_t panel) {
  return weight.builder().add("winograd_weight_transform", {weight},
                              {{"tile", std::move(tile)}, {"strides", std::move(strides)}, {"panel", panel}});
}

Val withPreparedWeight(OpName op, const Node& node, Val weight, Attrs extra, Val input) {
  extra.insert(node.attrs.begin(), node.attrs.end());
  extra["shape"] = node.output()->shape();
  GraphBuilder& g = weight.builder();
  Vals inputs = {input.defined() ? input : g.wrap(node.inputs[0]), weight};
  if (isIntegerProduct(node)) inputs.push_back(g.wrap(node.inputs[2]));
  return g.addLike(node, op, inputs, std::move(extra));
}

}  // namespace ops
}  // namespace kiln
