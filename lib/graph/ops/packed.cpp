// Contractions whose weights come prepared, and the preparing.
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
  for (const WinogradAxis& axis : WinogradTiling::ofWeightTransform(node).axes)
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

Expr weightCoefficient(const WinogradAxis& axis, Expr point, Expr tap, DType dtype) {
  const Matrix& matrix = axis.matrices(dtype).weight;
  Expr coefficient = constant(dtype, 0);
  for (int64_t p = 0; p < axis.points(); ++p) {
    for (int64_t t = 0; t < axis.filter; ++t) {
      coefficient = select(eq(point, p) && eq(tap, t), constant(dtype, matrix[p][t]), coefficient);
    }
  }
  return coefficient;
}

// Runs only for a weight that is an input; constant folding has a fast routine of its own.
Expr weightTransformElement(const Node& node, Operands& in, const Exprs& index) {
  const Shape& weight = node.inputs[0]->shape();
  const WinogradTiling tiling = WinogradTiling::ofWeightTransform(node);
  const DType dtype = computeType(node.output()->dtype());
  const Exprs point = unflatten(index[1], toShape(tiling.points()));
  const Exprs ownTap = unflatten(index[2] / weight[1], toShape(tiling.taps()));
  const Expr channel = index[0] * node.integer("panel") + index[3];
  Shape summed;
  for (const WinogradAxis& axis : tiling.axes) summed.emplace_back(axis.filter / axis.taps());

  const Register total = in.code.declare("total", constant(dtype, 0), lanesOf(index));
  in.code.loops("tap", summed, [&](const Exprs& tap) {
    Exprs source = {channel, index[2] % weight[1]};
    Expr coefficient = constant(dtype, 1);
    for (size_t i = 0; i < tap.size(); ++i) {
      source.push_back(tap[i] + ownTap[i]);
      if (tiling.axes[i].isTransformed())
        coefficient = coefficient * weightCoefficient(tiling.axes[i], point[i], tap[i], dtype);
    }
    const Expr value = select(channel < weight[0], in.load(0, source, channel < weight[0]), 0);
    in.code.assign(total, fma(coefficient, value, in.code.read(total)));
  });
  return in.code.read(total);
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
       .pattern = Pattern::Anchor,
       .operands = 1,
       .infer = inferWeightTransform,
       .element = weightTransformElement,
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
