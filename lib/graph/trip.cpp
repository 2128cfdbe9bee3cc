#include "lib/graph/trip.h"

#include "lib/graph/ops.h"

namespace kiln {

Trip::Trip(const std::string& name, Expr count, const Vals& initial)
    : number(makeSymbol(name, {0, count->range.max}, 0)) {
  for (const Val& value : initial) carried.push_back(g.param({value.dtype(), value.shape()}, value->name));
}

Val Trip::operator()(Val outer) {
  Val& twin = twins_[outer.value()];
  if (!twin.defined()) {
    captures_.push_back(outer);
    twin = g.param({outer.dtype(), outer.shape()}, outer->name);
  }
  return twin;
}

Vals Trip::finish(GraphBuilder& outer, Expr count, bool conditional, const Vals& initial, const Body& body) {
  for (const Val& result : body(*this)) graph_.results.push_back(result.value());
  return ops::loop(outer, number, count, conditional, initial, captures_, std::move(graph_));
}

Vals Trip::repeat(GraphBuilder& outer, const std::string& name, Expr count, const Vals& carried,
                  const Body& body) {
  return Trip(name, count, carried).finish(outer, count, false, carried, body);
}

Vals Trip::repeatWhile(GraphBuilder& outer, const std::string& name, const Vals& carried, const Body& body) {
  return Trip(name, INT32_MAX, carried).finish(outer, INT32_MAX, true, carried, body);
}

Val zeros(GraphBuilder& g, const std::string& name, DType dtype, Shape shape) {
  const Val result = ops::broadcast(g.scalar(dtype, 0), std::move(shape));
  result->name = name;
  return result;
}

}  // namespace kiln
