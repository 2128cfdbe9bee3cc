// Reductions, softmax and norms.
#include <algorithm>

#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

Expr itself(Expr x, Expr /*position*/) { return x; }
Expr squared(Expr x, Expr /*position*/) { return x * x; }

Shape reducedShape(const Node& node) {
  Shape shape = node.inputs[0]->shape();
  for (const int64_t axis : node.get<Ints>("axes")) shape[axis] = 1;
  return shape;
}

Types inferReduce(const Node& node) { return {{node.inputs[0]->dtype(), reducedShape(node)}}; }
Types inferArgReduce(const Node& node) { return {{DType::I64, reducedShape(node)}}; }
Types inferMoments(const Node& node) {
  return Types(2, {computeType(node.inputs[0]->dtype()), reducedShape(node)});
}

void reduceRow(const Node& node, Row& row) { row.storeOnce({row.reduce(reducerOf(node), itself)}); }

void argReduceRow(const Node& node, Row& row) {
  const Expr best = row.reduce(reducerOf(node), itself);
  const Reducer pick = node.flag("last") ? Reducer::Max : Reducer::Min;
  // Narrow positions fill the same lanes as the elements do.
  const DType dtype = (row.length() < INT32_MAX) == true ? DType::I32 : DType::I64;
  const Expr place = row.reduce(pick, [&](Expr x, Expr position) {
    return select(eq(x, best) || isNan(x), cast(dtype, position), identityOf(pick, dtype));
  });
  row.storeOnce({cast(DType::I64, place)});
}

void softmaxRow(const Node& node, Row& row) {
  const Expr largest = row.reduce(Reducer::Max, itself);
  if (node.flag("log")) {
    // The sum's leading 1 is kept apart, or a confident class's small loss would round to zero.
    const Expr zero = constant(largest->dtype, 0), one = constant(largest->dtype, 1);
    const Expr ties =
        row.reduce(Reducer::Sum, [&](Expr x, Expr) { return select(eq(x - largest, 0), one, zero); });
    const Expr others = row.reduce(Reducer::Sum, [&](Expr x, Expr) {
      return select(eq(x - largest, 0), zero, apply(Op::Exp, {x - largest}));
    });
    const Expr rest = others + (ties - 1), total = rest + 1;
    const Expr logOfTotal = apply(Op::Log, {total}) + (rest - (total - 1)) / total;
    row.storeEach([&](Expr x) { return x - largest - logOfTotal; });
    return;
  }
  row.update([=](Expr x) { return apply(Op::Exp, {x - largest}); });
  const Expr scale = 1 / row.reduce(Reducer::Sum, itself);
  row.storeEach([&](Expr x) { return x * scale; });
}

Expr average(Row& row, const std::function<Expr(Expr, Expr)>& term) {
  const Expr total = row.reduce(Reducer::Sum, term);
  return total / cast(total->dtype, row.length());
}

// The second pass takes back the rounding of the first. A norm divides it by the row's spread, which may be
// next to nothing.
Expr meanOf(Row& row) {
  const Expr rough = average(row, itself);
  const Expr rest = average(row, [&](Expr x, Expr) { return x - rough; });
  return select(isNan(rest), rough, rough + rest);
}

// A pass of its own, because the mean of squares less the squared mean cancels badly.
Expr varianceAbout(Expr mean, Row& row) {
  return average(row, [&](Expr x, Expr position) { return squared(x - mean, position); });
}

void normalizeRow(const Node& node, Row& row) {
  const Expr mean = node.flag("center") ? meanOf(row) : Expr();
  const Expr spread = mean.defined() ? varianceAbout(mean, row) : average(row, squared);
  const Expr scale = 1 / apply(Op::Sqrt, {spread + node.get<double>("epsilon")});
  row.storeEach([&](Expr x) { return (mean.defined() ? x - mean : x) * scale; });
}

void momentsRow(const Node&, Row& row) {
  const Expr mean = meanOf(row);
  row.storeOnce({mean, varianceAbout(mean, row)});
}

void checkAxes(const Node& node) {
  const Ints& axes = node.get<Ints>("axes");
  const auto inside = [&](int64_t axis) { return axis >= 0 && axis < node.inputs[0]->rank(); };
  requireOf(node,
            std::ranges::all_of(axes, inside) &&
                std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end(),
            "axes that its input has, in rising order");
}

OpDef rowOp(OpName name, Types (*infer)(const Node&), void (*row)(const Node&, Row&), Response response,
            Outliers outliers, bool normalizes = false) {
  return {.name = name,
          .pattern = Pattern::Anchor,
          .operands = 1,
          .infer = infer,
          .row = row,
          .rules = checkAxes,
          .response = always(response),
          .outliers = always(outliers),
          .normalizes = normalizes};
}

Node& addRowOp(OpName op, Val x, Ints axes, Attrs attrs) {
  KILN_CHECK(std::ranges::is_sorted(axes) && (axes.empty() || (axes[0] >= 0 && axes.back() < x.rank())));
  if (!attrs.contains("reducer") && !isFloat(x.dtype()))
    fail("{} needs floats, not {}", op, nameOf(x.dtype()));
  attrs["axes"] = std::move(axes);
  return x.builder().addNode(op, {x}, std::move(attrs));
}

}  // namespace

OpDefs rowOps() {
  return {
      rowOp("reduce", inferReduce, reduceRow, Response::Smooth, Outliers::PassesOn),
      rowOp("arg_reduce", inferArgReduce, argReduceRow, Response::Ranks, Outliers::MayDrop),
      rowOp("softmax", inferLikeInput, softmaxRow, Response::Magnifies, Outliers::MayDrop),
      rowOp("normalize", inferLikeInput, normalizeRow, Response::Smooth, Outliers::MayDrop,
            /*normalizes=*/true),
      rowOp("moments", inferMoments, momentsRow, Response::Smooth, Outliers::PassesOn, /*normalizes=*/true),
  };
}

namespace ops {

Val reduce(Val x, Ints axes, Reducer reducer) {
  if (axes.empty()) return x;
  return x.builder().wrap(
      addRowOp("reduce", x, std::move(axes), {{"reducer", std::string(nameOf(reducer))}}).output());
}

Val mean(Val x, const Ints& axes) {
  const Val total = reduce(cast(x, computeType(x.dtype())), axes, Reducer::Sum);
  const Val count = x.builder().dim(product(permuted(x.shape(), axes)));
  return cast(total / cast(count, total.dtype()), x.dtype());
}

Val argReduce(Val x, int64_t axis, Reducer reducer, bool last) {
  x.builder().require(x.dim(axis) > 0, "an empty axis has no largest or smallest element");
  const Attrs attrs = {{"reducer", std::string(nameOf(reducer))}, {"last", int64_t{last}}};
  return x.builder().wrap(addRowOp("arg_reduce", x, {axis}, attrs).output());
}

Val softmax(Val x, Ints axes, bool log) {
  return x.builder().wrap(addRowOp("softmax", x, std::move(axes), {{"log", int64_t{log}}}).output());
}

Val normalize(Val x, Ints axes, double epsilon, bool center) {
  const Attrs attrs = {{"epsilon", epsilon}, {"center", int64_t{center}}};
  return x.builder().wrap(addRowOp("normalize", x, std::move(axes), attrs).output());
}

std::pair<Val, Val> moments(Val x, Ints axes) {
  const Node& node = addRowOp("moments", x, std::move(axes), {});
  return {x.builder().wrap(node.output(0)), x.builder().wrap(node.output(1))};
}

}  // namespace ops
}  // namespace kiln
