// Ops that make, rearrange, gather and scatter elements.
#include <algorithm>
#include <cstring>

#include "lib/graph/ops.h"
#include "lib/reference/routines.h"
#include "lib/support/error.h"

namespace kiln::reference {
namespace {

Tensors constant(const Call& call) { return {call.node.get<Tensor>("value")}; }
Tensors dims(const Call& call) { return {Tensor::ofInts(DType::I64, call.shape(), call.sizes("values"))}; }
Tensors reshape(const Call& call) { return {call.inputs[0].reshaped(call.shape())}; }
Tensors transpose(const Call& call) { return {transposed(call.inputs[0], call.node.get<Ints>("perm"))}; }

Tensors iota(const Call& call) {
  const Ints shape = call.shape();
  const int64_t axis = call.node.integer("axis");
  Ints strides(shape.size(), 0);
  strides[axis] = 1;
  return {collect(shape, {Tensor::ofInts(DType::I64, {shape[axis]}, firstAxes(shape[axis])), strides})};
}

Tensors slice(const Call& call) {
  const Ints shape = call.shape();
  const Ints starts = call.sizes("starts");
  const Ints steps = call.sizes("steps");
  View view{call.inputs[0]};
  for (size_t axis = 0; axis < shape.size() && elementCount(shape) > 0; ++axis) {
    const auto [low, high] = std::minmax({starts[axis], starts[axis] + (shape[axis] - 1) * steps[axis]});
    KILN_CHECK(low >= 0 && high < view.tensor.shape()[axis]);
    view.offset += starts[axis] * view.strides[axis];
    view.strides[axis] *= steps[axis];
  }
  return {collect(shape, view)};
}

Tensors broadcast(const Call& call) {
  const Ints shape = call.shape();
  return {collect(shape, {call.inputs[0], broadcastStrides(call.inputs[0].shape(), shape.size())})};
}

// After each axis comes one that does not move in the input.
Tensors repeat(const Call& call) {
  const View plain{call.inputs[0]};
  Ints shape, strides;
  for (int axis = 0; axis < plain.tensor.rank(); ++axis) {
    shape.insert(shape.end(), {plain.tensor.shape()[axis], call.node.get<Ints>("factors")[axis]});
    strides.insert(strides.end(), {plain.strides[axis], 0});
  }
  return {collect(shape, {plain.tensor, strides}).reshaped(call.shape())};
}

Tensors pad(const Call& call) {
  const Ints shape = call.shape();
  const Ints before = call.sizes("before");
  const Tensor result = collect(shape, {call.inputs[1], Ints(shape.size(), 0)});
  View from{call.inputs[0]};
  View to{result};
  Ints shared;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t first = std::max<int64_t>(before[axis], 0);
    const int64_t end = std::min(before[axis] + from.tensor.shape()[axis], shape[axis]);
    if (end <= first) return {result};
    shared.push_back(end - first);
    from.offset += (first - before[axis]) * from.strides[axis];
    to.offset += first * to.strides[axis];
  }
  copyElements(shared, from, to);
  return {result};
}

Tensors overlay(const Call& call) {
  const Tensor result = collect(call.inputs[0].shape(), View{call.inputs[0]});
  const Ints starts = call.sizes("starts");
  View to{result};
  for (size_t axis = 0; axis < starts.size(); ++axis) to.offset += starts[axis] * to.strides[axis];
  copyElements(call.inputs[1].shape(), View{call.inputs[1]}, to);
  return {result};
}

Tensors concat(const Call& call) {
  const int64_t axis = call.node.integer("axis");
  const Tensor result(call.inputs[0].dtype(), call.shape());
  View to{result};
  for (const Tensor& part : call.inputs) {
    copyElements(part.shape(), {part}, to);
    to.offset += part.shape()[axis] * to.strides[axis];
  }
  return {result};
}

// For each element of `shape`, the offset of the element of the data that it refers to.
Ints locate(const Call& call, const Ints& shape, int firstIndexInput) {
  const Ints& extents = call.inputs[0].shape();
  const Ints dataStrides = stridesOf(extents);
  const Ints& from = call.node.get<Ints>("from");
  Ints offsets(elementCount(shape));
  Ints direct(shape.size(), 0);
  for (size_t axis = 0, input = firstIndexInput; axis < from.size(); ++axis) {
    if (from[axis] != ops::kIndexed) {
      direct[from[axis]] += dataStrides[axis];
      continue;
    }
    const Tensor indices = converted(call.inputs[input++], DType::I64);
    forEachRun(shape, {stridesOf(shape), broadcastStrides(indices.shape(), shape.size())},
               [&](const Run& run) {
                 for (int64_t i = 0; i < run.length; ++i) {
                   const int64_t index = indices.as<int64_t>()[run.at(1, i)];
                   if (index < -extents[axis] || index >= extents[axis]) {
                     fail("an index is out of range: {} on an axis of size {}", index, extents[axis]);
                   }
                   offsets[run.at(0, i)] += (index < 0 ? index + extents[axis] : index) * dataStrides[axis];
                 }
               });
  }
  forEachRun(shape, {stridesOf(shape), direct}, [&](const Run& run) {
    for (int64_t i = 0; i < run.length; ++i) offsets[run.at(0, i)] += run.at(1, i);
  });
  return offsets;
}

void copyElement(const Tensor& from, int64_t source, const Tensor& to, int64_t target) {
  const int width = bytesOf(to.dtype());
  std::memcpy(to.bytes() + target * width, from.bytes() + source * width, width);
}

Tensors gather(const Call& call) {
  const Tensor result(call.inputs[0].dtype(), call.shape());
  const Ints offsets = locate(call, result.shape(), 1);
  for (int64_t i = 0; i < result.size(); ++i) copyElement(call.inputs[0], offsets[i], result, i);
  return {result};
}

Tensors scatter(const Call& call) {
  const bool replaces = call.node.get<std::string>("reducer") == "none";
  const Tensor data = replaces ? call.inputs[0] : widened(call.inputs[0]);
  const Tensor updates = converted(call.inputs[1], data.dtype());
  const Tensor result = collect(data.shape(), {data});
  const Ints offsets = locate(call, updates.shape(), 2);
  if (replaces) {
    for (int64_t i = 0; i < updates.size(); ++i) copyElement(updates, i, result, offsets[i]);
    return {result};
  }
  const Reducer reducer = reducerOf(call.node);
  withWidest(data.dtype(), [&]<typename T>(T) {
    for (int64_t i = 0; i < updates.size(); ++i) {
      T& element = result.as<T>()[offsets[i]];
      element = reduced(reducer, element, updates.as<T>()[i]);
    }
  });
  return {result};
}

}  // namespace

Routines movementRoutines() {
  return {{"constant", constant}, {"dims", dims},           {"iota", iota},
          {"copy", reshape},      {"reshape", reshape},     {"transpose", transpose},
          {"slice", slice},       {"broadcast", broadcast}, {"repeat", repeat},
          {"pad", pad},           {"concat", concat},       {"gather", gather},
          {"scatter", scatter},   {"overlay", overlay}};
}

}  // namespace kiln::reference
