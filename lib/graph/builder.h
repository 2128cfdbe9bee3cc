// Appends nodes to a graph.
#pragma once

#include <unordered_set>

#include "lib/graph/graph.h"

namespace kiln {

class GraphBuilder;

/// A value with the builder that its consumers go to, so that graphs can be written as formulas.
class Val {
 public:
  Val() = default;
  Val(GraphBuilder& builder, Value* value) : builder_(&builder), value_(value) {}

  bool defined() const { return value_ != nullptr; }
  GraphBuilder& builder() const { return *builder_; }
  Value* value() const { return value_; }
  Value* operator->() const { return value_; }

  DType dtype() const { return value_->dtype(); }
  const Shape& shape() const { return value_->shape(); }
  int rank() const { return value_->rank(); }
  /// A negative axis counts from the end.
  Expr dim(int64_t axis) const { return shape()[axis < 0 ? axis + rank() : axis]; }

 private:
  GraphBuilder* builder_ = nullptr;
  Value* value_ = nullptr;
};
using Vals = std::vector<Val>;

/// A guard's message, with the next of `values` in place of each "{}".
std::string fillBlanks(std::string message, const Exprs& values);

class GraphBuilder {
 public:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  Graph& graph() const { return graph_; }
  Val wrap(Value* value) { return {*this, value}; }
  Vals wrap(const Values& values);
  Vals outputsOf(const Node& node);
  Val param(TensorType type, std::string name = "") {
    return wrap(graph_.addParam(std::move(type), std::move(name)));
  }

  /// Appends a node and infers its types. The functions of ops.h also check what users can get wrong.
  Node& addNode(OpName op, const Vals& inputs, Attrs attrs = {}, std::vector<Graph> regions = {});
  Val add(OpName op, const Vals& inputs, Attrs attrs = {}) {
    return wrap(addNode(op, inputs, std::move(attrs)).output());
  }

  /// A node that takes over the marks and the choice of `node`; by default, its op and attributes too.
  Val addLike(const Node& node, OpName op, const Vals& inputs, Attrs attrs);
  Val addLike(const Node& node, const Vals& inputs);

  Val constant(Tensor value);
  /// A constant of rank 0.
  Val scalar(DType dtype, double value);
  /// An I64 tensor of a static `shape` whose elements are sizes.
  Val dims(Exprs values, Ints shape);
  Val dim(Expr value) { return dims({value}, {}); }
  /// An I64 tensor whose elements are their own index along `axis`.
  Val iota(Shape shape, int64_t axis);

  /// Fails now if `condition` is known to be false, and at run time if it turns out so. Each "{}" in the
  /// message stands for the next of `values`.
  void require(Expr condition, std::string_view message, Exprs values = {});

  /// Given to each node added.
  std::vector<std::string> origins;

 private:
  Graph& graph_;
  std::unordered_set<Expr> guarded_;
};

}  // namespace kiln
