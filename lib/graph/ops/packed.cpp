#include <algorithm>
#include <cmath>

#include "lib/graph/integer_ops.h"
#include "lib/graph/ops/families.h"
#include "lib/graph/packed_ops.h"

namespace kiln {

WinogradTiling::WinogradTiling(const Ints& tile, const Ints& kernel) {
  for (size_t axis = 0; axis < tile.size(); ++axis) axes.push_back({tile[axis], kernel[axis]});
}

Ints WinogradTiling::points() const {
  Ints points;
  for (const WinogradAxis& axis : axes) points.push_back(axis.points());
  return points;
}

Ints WinogradTiling::taps() const {
  Ints taps;
  for (const WinogradAxis& axis : axes) taps.push_back(axis.taps());
  return taps;
}

double WinogradTiling::error(int64_t depth, double unitRoundoff) const {
  // A running sum of n random terms gathers about 0.3 * sqrt(n) roundings; the transforms add a few more.
  double error = unitRoundoff * 0.3 * std::sqrt(static_cast<double>(depth) + 24);
  for (const WinogradAxis& axis : axes) {
    if (axis.isTransformed()) error *= winogradErrorGrowth(axis.tile, axis.kernel);
  }
  return error;
}

int64_t WinogradTiling::integerDivisor() const {
  int64_t divisor = 1;
  for (const WinogradAxis& axis : axes)
    divisor *= axis.isTransformed() ? axis.matrices(DType::I32).divisor : 1;
  return divisor;
}

bool WinogradTiling::isExactOnBytes(int64_t largestSum) const {
  const auto gain = [](const Matrix& matrix) {
    double most = 0;
    for (const auto& row : matrix) {
      double total = 0;
      for (const double entry : row) total += std::fabs(entry);
      most = std::max(most, total);
    }
    return most;
  };
  double input = 255;
  double weight = 128;
  for (const WinogradAxis& axis : axes) {
    if (!axis.isTransformed()) continue;
    if (axis.points() > kMostIntegerPoints) return false;
    input *= gain(axis.matrices(DType::I32).input);
    weight *= gain(axis.matrices(DType::I32).weight);
  }
  // The divisor's odd part has an inverse modulo 2^32. Each factor of two costs a bit.
  const int64_t twos = integerDivisor() & -integerDivisor();
  return std::max(input, weight) <= INT16_MAX && largestSum * twos <= INT32_MAX;
}

std::vector<Ints> winogradTiles(const Window& window) {
  std::vector<Ints> tiles = {{}};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const bool qualifies =
        window.kernel[axis] > 1 && window.strides[axis] == 1 && window.dilations[axis] == 1;
    const int64_t largest =
        qualifies ? std::max<int64_t>(1, kMostWinogradPoints + 1 - window.kernel[axis]) : 1;
    std::vector<Ints> longer;
    for (const Ints& tile : tiles) {
      for (int64_t size = 1; size <= largest; ++size) longer.emplace_back(tile).push_back(size);
    }
    tiles = longer;
  }
  tiles.erase(tiles.begin());
  return tiles;
}

namespace {

WinogradTiling tilingOfTransform(const Node& node) {
  const Shape& weight = node.inputs[0]->shape();
  return {node.get<Ints>("tile"), toInts({weight.begin() + 2, weight.end()})};
}

Types inferWeightTransform(const Node& node) {
  const Shape& weight = node.inputs[0]->shape();
  const WinogradTiling tiling = tilingOfTransform(node);
  const int64_t panel = node.integer("panel");
  return {{node.inputs[0]->dtype(),
           {ceilDiv(weight[0], panel), elementCount(tiling.points()), weight[1] * elementCount(tiling.taps()),
            panel}}};
}

Expr weightCoefficient(const WinogradAxis& axis, Expr point, Expr tap, DType dtype) {
  const Matrix& matrix = axis.matrices(dtype).weight;
  Expr coefficient = constant(dtype, 0);
  for (int64_t p = 0; p < axis.points(); ++p) {
    for (int64_t t = 0; t < axis.kernel; ++t) {
      coefficient = select(eq(point, p) && eq(tap, t), constant(dtype, matrix[p][t]), coefficient);
    }
  }
  return coefficient;
}

// Runs only for a weight that is an input; constant folding has a fast routine of its own.
Expr weightTransformElement(const Node& node, Operands& in, const Exprs& index) {
  const Shape& weight = node.inputs[0]->shape();
  const WinogradTiling tiling = tilingOfTransform(node);
  const DType dtype = computeType(node.output()->dtype());
  const Exprs point = unflatten(index[1], toShape(tiling.points()));
  const Exprs ownTap = unflatten(index[2] / weight[1], toShape(tiling.taps()));
  const Expr channel = index[0] * node.integer("panel") + index[3];
  Shape summed;
  for (const WinogradAxis& axis : tiling.axes) summed.emplace_back(axis.kernel / axis.taps());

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

}  // namespace

OpDefs packedOps() {
  return {
      {"winograd_weight_transform", Pattern::Anchor, inferWeightTransform, weightTransformElement},
      {"winograd_conv", Pattern::Anchor, inferPackedProduct},
      {"packed_conv", Pattern::Anchor, inferPackedProduct},
      {"packed_matmul", Pattern::Anchor, inferPackedProduct},
      // Inputs: x; the blocks [count, panel]; their input channels; each panel's first block, then the count.
      {"sparse_product", Pattern::Anchor, inferFromShapeAttr},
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

Val winogradWeightTransform(Val weight, Ints tile, int64_t panel) {
  return weight.builder().add("winograd_weight_transform", {weight},
                              {{"tile", std::move(tile)}, {"panel", panel}});
}

Val withPreparedWeight(std::string_view op, const Node& node, Val weight, Attrs extra, Val input) {
  extra.insert(node.attrs.begin(), node.attrs.end());
  extra["shape"] = node.output()->shape();
  GraphBuilder& g = weight.builder();
  Vals inputs = {input.defined() ? input : g.wrap(node.inputs[0]), weight};
  if (isIntegerProduct(node)) inputs.push_back(g.wrap(node.inputs[2]));
  const Val result = g.add(op, inputs, std::move(extra));
  result->producer->choice = node.choice;
  return result;
}

}  // namespace ops
}  // namespace kiln
