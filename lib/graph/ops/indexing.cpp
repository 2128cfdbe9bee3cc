// Gather and scatter, which read their indices from tensors.
#include <algorithm>
#include <set>

#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

// The place in the data that belongs to `index` of the output or of the updates.
Place locate(const Node& node, Operands& in, const Exprs& index, int firstIndexInput) {
  Place place;
  int input = firstIndexInput;
  for (const int64_t from : node.get<Ints>("from")) {
    if (from != ops::kIndexed) {
      place.index.push_back(index[from]);
      continue;
    }
    const Expr extent = node.inputs[0]->shape()[place.index.size()];
    const Expr given = cast(DType::I64, in.load(input, broadcastIndex(index, node.inputs[input]->shape())));
    ++input;
    // Tested in I64, since a GPU's indices may be narrower.
    const Expr limit = cast(DType::I64, extent);
    place.exists = place.exists && given < limit && given >= -limit;
    const Expr position = cast(DType::Index, given);
    place.index.push_back(select(position < 0, position + extent, position));
  }
  in.faultIf(!place.exists, "an index is out of range");
  return place;
}

Expr gatherElement(const Node& node, Operands& in, const Exprs& index) {
  const Place place = locate(node, in, index, 1);
  return in.load(0, place.index, place.exists);
}

// Upsampling and padding take every element of an axis.
Outliers outliersAfterGather(const Node& node) {
  const Tensor* indices = node.inputs.size() == 2 ? node.inputs[1]->constant() : nullptr;
  const Ints& from = node.get<Ints>("from");
  if (indices == nullptr) return Outliers::MayDrop;
  const Expr extent = node.inputs[0]->shape()[std::ranges::find(from, ops::kIndexed) - from.begin()];
  const Ints taken = indices->toInts();
  const bool takesAll = std::ssize(std::set(taken.begin(), taken.end())) == extent.asInt();
  return takesAll ? Outliers::PassesOn : Outliers::MayDrop;
}

// It reads its data so only where it pads, by reflection or repetition.
bool gatherReadsOnce(const Node& node, int operand) {
  const double growth = typical(node.output()->type.size()) / typical(node.inputs[0]->type.size());
  return operand > 0 || (growth > 1 && growth < 2 && node.output()->rank() == node.inputs[0]->rank());
}

void scatterProcedure(const Node& node, Procedure& procedure) {
  procedure.fill([](Operands& in, const Exprs& index) { return in.load(0, index); });

  // Updates that differ along an axis which the data shares cannot collide, so those axes run in parallel.
  Shape parallel = node.inputs[1]->shape();
  Shape serial = parallel;
  for (int64_t axis = 0; axis < std::ssize(serial); ++axis) {
    (std::ranges::count(node.get<Ints>("from"), axis) > 0 ? serial : parallel)[axis] = 1;
  }
  procedure.forEach(parallel, [&](Procedure::Task& task, const Exprs& outer) {
    task.code.loops("update", serial, [&](Exprs index) {
      for (size_t axis = 0; axis < index.size(); ++axis) index[axis] = index[axis] + outer[axis];
      const Place place = locate(node, task, index, 2);
      task.code.when(place.exists, [&] {
        Expr value = task.load(1, index);
        if (node.get<std::string>("reducer") != "none")
          value = combine(reducerOf(node), task.readOutput(place.index), value);
        task.writeOutput(place.index, value);
      });
    });
  });
}

Vals checkedOperands(Vals operands, const Vals& indices, const Ints& from, const Shape& shape) {
  const Val data = operands[0];
  KILN_CHECK(std::ssize(from) == data.rank() &&
             std::ranges::count(from, ops::kIndexed) == std::ssize(indices));
  for (int axis = 0; axis < data.rank(); ++axis) {
    if (from[axis] == ops::kIndexed) continue;
    data.builder().require(shape[from[axis]] <= data.dim(axis),
                           "the indices span {} along axis {}, but the data only {}",
                           {shape[from[axis]], axis, data.dim(axis)});
  }
  for (const Val& index : indices) {
    if (!isInteger(index.dtype())) fail("indices must be integers, not {}", nameOf(index.dtype()));
    KILN_CHECK(index.rank() <= std::ssize(shape));
    Shape wanted(shape.end() - index.rank(), shape.end());
    for (int axis = 0; axis < index.rank(); ++axis) {
      if (index.dim(axis) == 1) wanted[axis] = 1;
    }
    operands.push_back(ops::broadcast(index, wanted));
  }
  return operands;
}

// `walked` is the rank of the output or of the updates.
void checkIndices(const Node& node, int64_t firstIndex, int64_t walked) {
  const Ints& from = node.get<Ints>("from");
  const auto isSource = [&](int64_t axis) { return axis >= ops::kIndexed && axis < walked; };
  requireOf(node, std::ssize(from) == node.inputs[0]->rank() && std::ranges::all_of(from, isSource),
            "a source for each axis of its data");
  requireOf(node, std::ranges::count(from, ops::kIndexed) == std::ssize(node.inputs) - firstIndex,
            "an index tensor for each indexed axis");
  for (size_t i = firstIndex; i < node.inputs.size(); ++i)
    requireOf(node, node.inputs[i]->rank() <= walked, "indices that broadcast");
}

}  // namespace

OpDefs indexingOps() {
  return {
      {.name = "gather",
       .pattern = Pattern::Movement,
       .operands = Arity::atLeast(1),
       .infer = inferFromShapeAttr,
       .element = gatherElement,
       .rules = [](const Node& node) { checkIndices(node, 1, lengthOf<Exprs>(node, "shape")); },
       .outliers = outliersAfterGather,
       .readsOnce = gatherReadsOnce},
      {.name = "scatter",
       .pattern = Pattern::Procedure,
       .operands = Arity::atLeast(2),
       .infer = inferLikeInput,
       .procedure = scatterProcedure,
       .rules = [](const Node& node) { checkIndices(node, 2, node.inputs[1]->rank()); }},
  };
}

namespace ops {

Val gather(Val data, const Vals& indices, Ints from, Shape shape) {
  const Vals operands = checkedOperands({data}, indices, from, shape);
  return data.builder().add("gather", operands, {{"from", std::move(from)}, {"shape", std::move(shape)}});
}

Val take(Val data, Val indices, int64_t axis) {
  Shape shape = data.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  Ints from = firstAxes(data.rank());
  from[axis] = kIndexed;
  Shape aligned = indices.shape();
  for (int64_t later = axis + 1; later < data.rank(); ++later) {
    from[later] += indices.rank() - 1;
    aligned.emplace_back(1);
  }
  return gather(data, {reshape(indices, aligned)}, from, shape);
}

Val scatter(Val data, Val updates, const Vals& indices, Ints from, std::optional<Reducer> reducer) {
  requireSameDType({data, updates});
  const Vals operands = checkedOperands({data, updates}, indices, from, updates.shape());
  return data.builder().add(
      "scatter", operands,
      {{"from", std::move(from)}, {"reducer", std::string(reducer ? nameOf(*reducer) : "none")}});
}

}  // namespace ops
}  // namespace kiln
