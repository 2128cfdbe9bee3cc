#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

// reshape(reshape(x)) => reshape(x)
Val mergeReshapes(GraphBuilder& g, const Node& node) {
  const Node* inner = node.inputs[0]->producedBy("reshape");
  if (inner == nullptr) return {};
  const Val x = g.wrap(inner->inputs[0]);
  return x.shape() == node.output()->shape() ? x : g.addLike(node, {x});
}

// transpose(transpose(x)) => transpose(x)
Val mergeTransposes(GraphBuilder& g, const Node& node) {
  const Node* inner = node.inputs[0]->producedBy("transpose");
  if (inner == nullptr) return {};
  return transpose(g.wrap(inner->inputs[0]), permuted(inner->get<Ints>("perm"), node.get<Ints>("perm")));
}

// slice(slice(x)) => slice(x), and slice(concat(..., x, ...)) => slice(x) where it lies within that part
Val sliceOfSource(Val x, Exprs starts, Exprs steps, const Shape& shape) {
  GraphBuilder& g = x.builder();
  if (const Node* inner = x->producedBy("slice")) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const Expr step = inner->get<Exprs>("steps")[axis];
      starts[axis] = abbreviated(inner->get<Exprs>("starts")[axis] + starts[axis] * step);
      steps[axis] = shape[axis] == 1 ? 1 : abbreviated(steps[axis] * step);
    }
    return sliceOfSource(g.wrap(inner->inputs[0]), starts, steps, shape);
  }
  if (const Node* whole = x->producedBy("concat")) {
    const int64_t axis = whole->integer("axis");
    Expr first = starts[axis];
    for (Value* part : whole->inputs) {
      const Expr extent = part->shape()[axis], last = first + (shape[axis] - 1) * steps[axis];
      if (!first.isConst() || !extent.isConst()) break;
      if ((min(first, last) >= 0 && max(first, last) < extent) == true)
        return sliceOfSource(g.wrap(part), withDim(starts, axis, first), steps, shape);
      first = first - extent;
    }
  }
  return slice(x, starts, steps, shape);
}

Val shortenSlice(GraphBuilder& g, const Node& node) {
  const Value* x = node.inputs[0];
  if (x->producedBy("slice") == nullptr && x->producedBy("concat") == nullptr) return {};
  return sliceOfSource(g.wrap(node.inputs[0]), node.get<Exprs>("starts"), node.get<Exprs>("steps"),
                       node.output()->shape());
}

// x * 1 => x
Val dropUnitFactor(GraphBuilder& g, const Node& node) {
  const auto product = matchWithConstant(node.output(), "mul");
  return product && scalarOf(product->constant) == 1 ? g.wrap(product->other) : Val();
}

// pow(x, 2) => x * x, and likewise for the other small whole exponents
Val expandPower(GraphBuilder& g, const Node& node) {
  const Val x = g.wrap(node.inputs[0]);
  const std::optional<double> exponent = scalarOf(node.inputs[1]);
  if (x.shape() != node.output()->shape()) return {};
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1) return 1 / x;
  return {};
}

// erf(x / c) => erf(x * (1 / c)), as in GELU. That rounds once more, which is within erf's own error.
Val multiplyBeforeErf(GraphBuilder& g, const Node& node) {
  const Node* quotient = node.inputs[0]->producedBy("div");
  if (quotient == nullptr || isNarrowFloat(node.output()->dtype())) return {};
  const Val x = g.wrap(quotient->inputs[0]);
  const std::optional<double> divisor = scalarOf(quotient->inputs[1]);
  if (!divisor || !std::isnormal(static_cast<float>(1 / *divisor)) || x.shape() != node.output()->shape())
    return {};
  return g.addLike(node, {x * (1 / *divisor)});
}

// conv(pad(x, 0)) => conv(x) with more padding
Val absorbPadding(GraphBuilder& g, const Node& node) {
  const Node* padding = node.inputs[0]->producedBy("pad");
  if (padding == nullptr || scalarOf(padding->inputs[1]) != 0) return {};
  const Val x = g.wrap(padding->inputs[0]);
  Window window = Window::of(node);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr before = padding->get<Exprs>("before")[axis];
    const Expr after = padding->output()->shape()[axis] - x.dim(axis) - before;
    if (axis < 2 ? before != 0 || after != 0 : (before >= 0 && after >= 0) != true) return {};
    if (axis >= 2) window.pads[axis - 2] = window.pads[axis - 2] + before;
  }
  return conv(x, g.wrap(node.inputs[1]), window, node.integer("groups"));
}

// A pool of stride 1 over a box is a pool along each axis in turn. That stores two more tensors, and is worth
// it from 3x3x3 or 5x5 on, where it reads 2.5 times fewer taps.
Val separatePool(GraphBuilder& g, const Node& node) {
  const Window window = Window::of(node);
  int64_t taps = 0;
  for (const int64_t filter : window.filter) taps += filter > 1 ? filter : 0;
  if (elementCount(window.strides) != 1 || taps == 0 || 2 * window.taps() < 5 * taps ||
      isNarrowFloat(node.output()->dtype()))
    return {};
  Val x = g.wrap(node.inputs[0]);
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.filter[axis] == 1 && window.pads[axis] == 0 && window.size[axis] == x.dim(axis)) continue;
    Window along{Ints(x.rank(), 1), window.strides, window.dilations,
                 withDim(Exprs(x.rank(), 0), axis, window.pads[axis]),
                 withDim(x.shape(), axis, window.size[axis])};
    along.filter[axis] = window.filter[axis];
    x = pool(x, along, reducerOf(node));
  }
  return x;
}

// x + broadcast(y) => x + y, where x has the full shape anyway
Val dropBroadcast(GraphBuilder& g, const Node& node) {
  const Shape& shape = node.output()->shape();
  Vals inputs;
  bool dropped = false;
  for (Value* input : node.inputs) {
    const Node* spread = input->producedBy("broadcast");
    Value* source = spread != nullptr ? spread->inputs[0] : input;
    const bool implicit = fitsWithin(source->shape(), shape);
    dropped |= implicit && spread != nullptr;
    inputs.push_back(g.wrap(implicit ? source : input));
  }
  const bool keepsShape = std::ranges::any_of(inputs, [&](Val input) { return input.shape() == shape; });
  return dropped && keepsShape ? g.addLike(node, inputs) : Val();
}

struct Identity {
  OpName op;
  Val (*apply)(GraphBuilder&, const Node&);
};

constexpr Identity kIdentities[] = {
    {"reshape", mergeReshapes}, {"transpose", mergeTransposes}, {"mul", dropUnitFactor},
    {"pow", expandPower},       {"conv", absorbPadding},        {"pool", separatePool},
    {"slice", shortenSlice},    {"erf", multiplyBeforeErf},
};

// concat(a, b, c) => concat(concat(a, b), c) where concat(a, b) exists, so a dense block grows in place.
class ConcatChains {
 public:
  Val extend(GraphBuilder& g, const Node& node) {
    Chain& last = byFirstPart_[node.inputs[0]];
    const bool extends = last.whole != nullptr && last.whole->uses > 0 && last.axis == node.integer("axis") &&
                         last.parts.size() < node.inputs.size() &&
                         std::equal(last.parts.begin(), last.parts.end(), node.inputs.begin());
    Val longer;
    if (extends) {
      Vals parts = {g.wrap(last.whole)};
      for (size_t i = last.parts.size(); i < node.inputs.size(); ++i) parts.push_back(g.wrap(node.inputs[i]));
      longer = concat(parts, last.axis);
    }
    last = {node.inputs, node.integer("axis"), extends ? longer.value() : node.output()};
    return longer;
  }

 private:
  struct Chain {
    Values parts;
    int64_t axis = 0;
    Value* whole = nullptr;
  };
  std::unordered_map<const Value*, Chain> byFirstPart_;
};

}  // namespace

void simplify(Graph& graph) {
  ConcatChains chains;
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    Val simpler;
    const auto* identity = std::ranges::find(kIdentities, node.op->name, &Identity::op);
    if (identity != std::end(kIdentities)) simpler = identity->apply(g, node);
    if (node.is("concat")) simpler = chains.extend(g, node);
    if (!simpler.defined() && node.op->pattern == Pattern::Elementwise) simpler = dropBroadcast(g, node);
    return replaceWith(simpler);
  });
}

}  // namespace kiln
