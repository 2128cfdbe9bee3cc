// Sequences and optionals, resolved while importing.
#include "lib/onnx/limits.h"
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

// Input `index` as a position from 0 to `last`, which is also the default.
int64_t positionIn(Call& call, int index, int64_t length, int64_t last) {
  const int64_t given =
      call.has(index) ? call.constantInts(call.scalar(index), "a position in a sequence")[0] : last;
  const int64_t position = given < 0 ? given + length : given;
  if (position < 0 || position > last)
    fail("position {} is out of range for a sequence of {}", given, length);
  return position;
}

bool hasDynamicLength(Call& call) { return call.anySequence(0).stacked.defined(); }

Outputs sequenceLength(Call& call) {
  const Item list = call.anySequence(0);
  return call.g.dim(std::ssize(*list.sequence) + (list.stacked.defined() ? list.stacked.dim(0) : 0));
}

// Whether the elements after the stacked ones have their shape.
bool isEven(const Item& list) {
  return std::ranges::all_of(*list.sequence, [&](Val x) { return x.shape() == dimsOf(list.stacked, 1); });
}

// The element's shape must be known now, so a position is either plainly among the last or checked to be not.
Val unevenElement(Call& call, const Item& list) {
  const Expr position = call.integersIn(call.scalar(1))[0], stacked = list.stacked.dim(0);
  const int64_t last = std::ssize(*list.sequence);
  for (int64_t i = 0; i < last; ++i) {
    if (position == stacked + i || position == Expr(i - last)) return (*list.sequence)[i];
  }
  const Expr index = select(position < 0, position + stacked + last, position);
  call.g.require(
      index >= 0 && index < stacked,
      "position {} is not among a sequence's {} elements of one shape; to reach a shorter last one "
      "this way, pin the sizes with --dim or --input-shape",
      {position, stacked});
  return pick(list.stacked, 0, index);
}

Outputs sequenceAt(Call& call) {
  if (hasDynamicLength(call)) {
    const Item list = call.item(0);
    return isEven(list) ? take(stackedElements(list), call.scalar(1), 0) : unevenElement(call, list);
  }
  const Vals elements = call.sequence(0);
  const Val position = call.scalar(1);
  const auto likeFirst = [&](Val x) { return x.shape() == elements[0].shape(); };
  if (!call.known(position) && !elements.empty() && std::ranges::all_of(elements, likeFirst)) {
    return take(stack(elements, 0), position, 0);
  }
  return elements[positionIn(call, 1, std::ssize(elements), std::ssize(elements) - 1)];
}

Outputs sequenceInsert(Call& call) {
  if (Item list = call.item(0); list.sequence && !call.has(2)) {
    list.sequence->push_back(call.input(1));
    return list;
  }
  Vals elements = call.sequence(0);
  elements.insert(elements.begin() + positionIn(call, 2, std::ssize(elements), std::ssize(elements)),
                  call.input(1));
  return Item::sequenceOf(elements);
}

Outputs sequenceErase(Call& call) {
  Vals elements = call.sequence(0);
  elements.erase(elements.begin() + positionIn(call, 1, std::ssize(elements), std::ssize(elements) - 1));
  return Item::sequenceOf(elements);
}

Outputs sequenceEmpty(Call& call) {
  call.ignore("dtype");
  return Item::sequenceOf({});
}

Outputs concatFromSequence(Call& call) {
  if (hasDynamicLength(call)) {
    const Item list = call.item(0);
    const int rank = list.stacked.rank();
    if (call.flag("new_axis")) return moveAxis(stackedElements(list), 0, call.axis(rank));
    const int64_t axis = call.axis(rank - 1);
    const Val first = mergeAxes(moveAxis(list.stacked, 0, axis), axis, axis + 2);
    return list.sequence->empty() ? first : concat(joined({first}, *list.sequence), axis);
  }
  const Vals elements = call.sequence(0);
  if (elements.empty()) fail("the sequence is empty");
  const int rank = elements[0].rank();
  return call.flag("new_axis") ? stack(elements, call.axis(rank + 1)) : concat(elements, call.axis(rank));
}

// All parts but the last are whole, so they can be stacked.
Item splitUnevenly(Call& call, Val x, int64_t axis, int64_t chunk) {
  const Expr extent = x.dim(axis);
  call.g.require(extent > 0, "an axis of dynamic length that is split into parts must not be empty");
  const Expr whole = max(extent - 1, 0) / chunk;
  Item list = Item::sequenceOf({sliceAxis(x, axis, whole * chunk, extent - whole * chunk)});
  list.stacked = moveAxis(splitAxis(sliceAxis(x, axis, 0, whole * chunk), axis, {whole, chunk}), axis, 0);
  call.scope.state().unevenLengths.push_back(list.stacked.dim(0) + 1);
  return list;
}

Outputs splitToSequence(Call& call) {
  const Val x = call.input(0);
  const int64_t axis = call.axis(x.rank(), 0);
  const bool squeezes = !call.flag("keepdims", true) && !call.has(1);
  if (call.has(1) && call.input(1).rank() > 0)
    return Item::sequenceOf(splitInto(x, axis, call.countsIn(call.input(1))));
  const int64_t chunk = call.has(1) ? call.constantInts(call.input(1), "the length of a sequence")[0] : 1;
  if (chunk < 1) fail("split is {}, but must be positive", chunk);
  if (chunk == 1 && !x.dim(axis).isConst()) {
    Item list = Item::sequenceOf({});
    list.stacked = moveAxis(squeezes ? x : unsqueeze(x, axis + 1), axis, 0);
    return list;
  }
  if (!x.dim(axis).isConst()) return splitUnevenly(call, x, axis, chunk);
  const int64_t extent = call.constantInts(call.g.dim(x.dim(axis)), "the length of a sequence")[0];
  if (extent / chunk > kMaxListLength) fail("the sequence is longer than Kiln's limit of {}", kMaxListLength);
  Vals parts;
  for (int64_t start = 0; start < extent; start += chunk) {
    parts.push_back(squeezes ? pick(x, axis, start)
                             : sliceAxis(x, axis, start, std::min(chunk, extent - start)));
  }
  return Item::sequenceOf(parts);
}

Outputs sequenceMap(Call& call) {
  const SourceGraph& body = call.graph("body");
  const size_t length = call.sequence(0).size();
  Items results(body.outputs.size(), Item::sequenceOf({}));
  Items operands;
  for (int input = 0; input < call.inputCount(); ++input) {
    const Item& operand = operands.emplace_back(call.item(input));
    if (operand.sequence && call.sequence(input).size() != length) fail("the sequences differ in length");
  }
  for (size_t i = 0; i < length; ++i) {
    Items arguments;
    for (const Item& operand : operands)
      arguments.emplace_back(operand.sequence ? (*operand.sequence)[i] : operand.tensor);
    const Items mapped = Scope(call.scope, call.scope.region()).run(body, arguments);
    for (size_t output = 0; output < results.size(); ++output) {
      if (!mapped[output].tensor.defined()) fail("the body must return tensors");
      results[output].sequence->push_back(mapped[output].tensor);
    }
  }
  return results;
}

Outputs optional(Call& call) {
  call.ignore("type");
  return call.item(0);
}

Outputs optionalGetElement(Call& call) {
  if (!call.has(0)) fail("the optional is empty");
  return call.item(0);
}

}  // namespace

Val stackedElements(const Item& sequence) {
  if (sequence.sequence->empty()) return sequence.stacked;
  const Val last = stack(*sequence.sequence, 0);
  return sequence.stacked.defined() ? concat({sequence.stacked, last}, 0) : last;
}

OnnxOps sequenceOps() {
  return {
      {"ConcatFromSequence", 11, concatFromSequence},
      {"Optional", 15, optional},
      {"OptionalGetElement", 15, optionalGetElement},
      {"OptionalHasElement", 15, [](Call& call) { return call.g.scalar(DType::Bool, call.has(0) ? 1 : 0); }},
      {"SequenceAt", 11, sequenceAt, "A constant position if the elements differ in shape."},
      {"SequenceConstruct", 11, [](Call& call) { return Item::sequenceOf(call.inputs()); }},
      {"SequenceEmpty", 11, sequenceEmpty},
      {"SequenceErase", 11, sequenceErase, "A constant position."},
      {"SequenceInsert", 11, sequenceInsert, "A constant position."},
      {"SequenceLength", 11, sequenceLength},
      {"SequenceMap", 17, sequenceMap},
      {"SplitToSequence", 11, splitToSequence, "A constant part size, or a list of constant length."},
  };
}

}  // namespace kiln::frontend
