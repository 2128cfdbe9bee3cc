// PyTorch exports `x[..., i] = y` as a scatter, with an index for every element. Where constant indices count
// evenly, a gather is a slice and a scatter is a concat, which other kernels absorb.
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

Expr unknown() { return makeVar("unknown", DType::Index); }

// For a constant whose elements change by one step along one axis.
Expr formulaOf(const Tensor& indices, const Exprs& index) {
  if (indices.size() == 0 || !isInteger(indices.dtype())) return unknown();
  const int64_t first = indices.getInt(0), last = indices.getInt(indices.size() - 1);
  if (std::min(first, last) < 0 || std::max(first, last) > INT32_MAX) return unknown();
  if (indices.size() == 1) return first;
  const auto axis = std::ranges::find(indices.shape(), indices.size());
  const int64_t step = (last - first) / (indices.size() - 1);
  for (int64_t i = 0; i < indices.size(); ++i) {
    if (axis == indices.shape().end() || indices.getInt(i) != first + i * step) return unknown();
  }
  return first + step * index[axis - indices.shape().begin()];
}

/// Finds an element of a tensor of indices as a formula of its place, through views and concats.
class IndexFormula : public Operands {
 public:
  IndexFormula(LoopBuilder& code, const Node& node) : Operands(code), node_(node) {}

  Expr load(int input, const Exprs& index, Expr mask) override {
    const Value* value = node_.inputs[input];
    if (mask == false) return 0;
    if (value->constant() != nullptr) return formulaOf(*value->constant(), index);
    const Node* producer = value->producer;
    if (mask != true || (!isView(value) && value->producedBy("concat") == nullptr)) return unknown();
    IndexFormula operands(code, *producer);
    const Expr element = producer->op->element(*producer, operands, index);
    return element->op == Op::Cast ? element->args[0] : cast(DType::Index, element);
  }
  void faultIf(Expr, std::string) override {}

 private:
  const Node& node_;
};

struct Stride {
  Exprs starts, steps;
};

/// How a gather or a scatter over `shape` walks its data, if it does so evenly and stays inside.
std::optional<Stride> strideOf(const Node& node, const Shape& shape, int firstIndexInput) {
  const Shape& data = node.inputs[0]->shape();
  if (shape.size() != data.size() || product(shape) == 0) return std::nullopt;
  Exprs index;
  for (const Expr extent : shape) index.push_back(extent == 1 ? 0 : makeCounter("i", extent));
  LoopBuilder unused;
  IndexFormula indices(unused, node);
  Stride stride;
  int input = firstIndexInput;
  for (size_t axis = 0; axis < data.size(); ++axis) {
    const int64_t from = node.get<Ints>("from")[axis];
    const Expr source = from != kIndexed
                            ? index[from]
                            : indices.load(input, broadcastIndex(index, node.inputs[input]->shape()), true);
    input += from == kIndexed ? 1 : 0;
    const auto at = [&](int i) {
      return shape[axis] == 1 ? source + i : substitute(source, {{index[axis], i}});
    };
    const Expr start = at(0), step = at(1) - start;
    if (!start.isConst() || !step.isConst() || step == 0 || source != start + step * index[axis] ||
        (source >= 0 && source < data[axis]) != true)
      return std::nullopt;
    stride.starts.push_back(start);
    stride.steps.push_back(step);
  }
  return stride;
}

// `data` with `patch` from `starts` on. The two have the same extents before `axis`.
Val withPatch(Val data, Val patch, const Exprs& starts, int axis) {
  if (axis == data.rank()) return patch;
  const Expr end = starts[axis] + patch.dim(axis);
  return concat({sliceAxis(data, axis, 0, starts[axis]),
                 withPatch(sliceAxis(data, axis, starts[axis], patch.dim(axis)), patch, starts, axis + 1),
                 sliceAxis(data, axis, end, data.dim(axis) - end)},
                axis);
}

}  // namespace

void raiseSlices(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) -> Vals {
    if (node.is("gather")) {
      const Shape& shape = node.output()->shape();
      if (const auto stride = strideOf(node, shape, 1))
        return {slice(g.wrap(node.inputs[0]), stride->starts, stride->steps, shape)};
    } else if (node.is("scatter") && node.get<std::string>("reducer") == "none") {
      const auto stride = strideOf(node, node.inputs[1]->shape(), 2);
      if (stride && stride->steps == Exprs(stride->steps.size(), 1))
        return {withPatch(g.wrap(node.inputs[0]), g.wrap(node.inputs[1]), stride->starts, 0)};
    }
    return {};
  });
}

}  // namespace kiln
