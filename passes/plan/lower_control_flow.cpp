// A region computes its results into storage of its own; copies then carry them out, or to the next trip.
// Only what a loop changes by overlays stays where it is.
#include <algorithm>

#include "passes/plan/plan_builder.h"
#include "passes/plan/updates_in_place.h"

namespace kiln {
namespace {

Expr readCondition(PlanBuilder& builder, const Value* value, Expr symbol) {
  builder.emit(step::Read{symbol, builder.addressOf(value), DType::Bool});
  return !eq(symbol, 0);
}

Expr newCondition() { return makeSymbol("condition", {0, 255}, 1); }

// Gives the dims of `to` that the node defines the values that they have in `from`, all at once, and copies.
void carry(PlanBuilder& builder, const Node& node, const Values& from, size_t count) {
  step::Assign sizes;
  for (int i = 0; i < static_cast<int>(count); ++i) {
    for (int axis = 0; axis < from[i]->rank(); ++axis) {
      const Expr dim = node.output(i)->shape()[axis];
      if (std::ranges::count(node.get<Exprs>("defines"), dim) == 0) continue;
      sizes.symbols.push_back(dim);
      sizes.values.push_back(from[i]->shape()[axis]);
    }
  }
  if (!sizes.symbols.empty()) builder.emit(sizes);
  for (int i = 0; i < static_cast<int>(count); ++i) builder.copy(node.output(i), from[i]);
}

Shape elementShape(const Value* stack) { return {stack->shape().begin() + 1, stack->shape().end()}; }
Expr elementBytes(const Value* stack) { return product(elementShape(stack)) * bytesOf(stack->dtype()); }

void beginStack(PlanBuilder& builder, const Node& loop, const Value* stack) {
  for (const Expr dim : elementShape(stack)) {
    if (std::ranges::count(loop.get<Exprs>("defines"), dim) > 0) builder.emit(step::Assign{{dim}, {0}});
  }
  // A stack of unknown height always has room for the trip that is under way.
  const Expr height = loop.flag("conditional") ? loop.get<Expr>("iteration") + 1 : stack->shape()[0];
  const int storage = builder.addStorage(Storage::Kind::Temporary, stack->name, height * elementBytes(stack));
  builder.setAddress(stack, {storage});
  builder.reserve(storage);
}

void push(PlanBuilder& builder, const Node& loop, const Value* element, const Value* stack) {
  const Expr iteration = loop.get<Expr>("iteration");
  const Shape shape = elementShape(stack);
  for (int axis = 0; axis < element->rank(); ++axis) {
    const Expr dim = element->shape()[axis];
    if (dim == shape[axis]) continue;
    builder.emit(step::Guard{eq(iteration, 0) || eq(dim, shape[axis]),
                             "a value that a loop stacks changed size from {} to {}",
                             {shape[axis], dim}});
    builder.emit(step::Assign{{shape[axis]}, {dim}});
  }
  const int storage = builder.addressOf(stack).storage;
  builder.reserve(storage, true);
  builder.emit(step::Copy{
      {storage, iteration * elementBytes(stack)}, builder.addressOf(element), elementBytes(stack)});
}

}  // namespace

void lowerIf(PlanBuilder& builder, const Node& node) {
  const auto lowerBranch = [&](const Graph& branch) {
    return builder.collect([&] {
      for (size_t i = 0; i < branch.params.size(); ++i)
        builder.setAddress(branch.params[i].get(), builder.addressOf(node.inputs[i + 1]));
      builder.lower(branch);
      carry(builder, node, branch.results, branch.results.size());
    });
  };
  const Expr condition = readCondition(builder, node.inputs[0], newCondition());
  builder.emit(step::If{condition, lowerBranch(node.regions[0]), lowerBranch(node.regions[1])});
}

void lowerLoop(PlanBuilder& builder, const Node& node) {
  const Graph& body = node.regions[0];
  const Expr iteration = node.get<Expr>("iteration");
  const int carried = static_cast<int>(node.integer("carried"));
  const int outputs = static_cast<int>(node.outputs.size());
  const Expr flag = newCondition();
  const auto readFlag = [&] {
    return node.flag("conditional") ? readCondition(builder, node.output(0), flag) : Expr(true);
  };

  builder.emit(step::Assign{{iteration}, {0}});
  carry(builder, node, node.inputs, carried);
  for (int i = carried; i < outputs; ++i) beginStack(builder, node, node.output(i));
  for (int i = 0; i < std::ssize(body.params); ++i) {
    builder.setAddress(body.params[i].get(),
                       builder.addressOf(i < carried ? node.output(i) : node.inputs[i]));
  }
  for (int i = 0; i < carried; ++i) {
    if (isCarriedInPlace(node, i)) builder.setAddress(body.results[i], builder.addressOf(node.output(i)));
  }
  // Counted apart from `iteration`, whose range may rule out the value that ends the loop.
  const Expr trips = makeVar("trips", DType::Index);
  builder.emit(step::Assign{{trips}, {0}});
  const Expr condition = readFlag() && trips < node.get<Expr>("limit");
  const auto trip = [&] {
    builder.lower(body);
    for (int i = carried; i < outputs; ++i) push(builder, node, body.results[i], node.output(i));
    carry(builder, node, body.results, carried);
    builder.emit(step::Assign{{trips, iteration}, {trips + 1, trips + 1}});
    readFlag();
  };
  step::While loop{condition, builder.collect(trip)};
  if (node.marks.reportsProgress) loop.trips = node.get<Expr>("limit");
  builder.emit(std::move(loop));
}

}  // namespace kiln
