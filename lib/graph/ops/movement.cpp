// Ops that make or rearrange elements without looking at their values.
#include <algorithm>

#include "lib/graph/ops/families.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

Types inferConstant(const Node& node) {
  const auto& value = node.get<Tensor>("value");
  return {{value.dtype(), toShape(value.shape())}};
}

Types inferSizes(const Node& node) { return {{DType::I64, node.get<Exprs>("shape")}}; }

Expr dimsElement(const Node& node, Operands&, const Exprs& index) {
  const auto& values = node.get<Exprs>("values");
  const Expr position = flatten(index, node.output()->shape());
  Expr value = values[0];
  for (size_t i = 1; i < values.size(); ++i) value = select(eq(position, i), values[i], value);
  return cast(DType::I64, value);
}

Expr iotaElement(const Node& node, Operands&, const Exprs& index) {
  return cast(DType::I64, index[node.integer("axis")]);
}

Expr reshapeElement(const Node& node, Operands& in, const Exprs& index) {
  return in.load(0, reshapeIndex(index, node.output()->shape(), node.inputs[0]->shape()));
}

Place reshapeDestination(const Node& node, const Place& from) {
  return {reshapeIndex(from.index, node.inputs[0]->shape(), node.output()->shape()), from.exists};
}

// Cuts both shapes into runs of axes of equal size, and orders the output's runs as the input's lie.
ViewLayout reshapedLayout(const Node& node) {
  const TensorType& from = node.inputs[0]->type;
  const Shape& to = node.output()->shape();
  const Ints inMemory = from.extendedAxes();
  std::vector<std::pair<int64_t, Ints>> runs;
  bool scrambles = false;
  int64_t in = 0;
  int64_t out = 0;
  while (out < std::ssize(to)) {
    Ints axes = {out};
    Expr wanted = to[out++];
    Expr covered = 1;
    int64_t place = -1;
    while (covered != wanted && (in < from.rank() || out < std::ssize(to))) {
      if (in == from.rank() || (out < std::ssize(to) && exactDiv(covered, wanted))) {
        wanted = wanted * to[axes.emplace_back(out++)];
      } else if (const Expr extent = from.shape[in++]; extent != 1) {
        const int64_t position = std::ranges::find(inMemory, in - 1) - inMemory.begin();
        scrambles |= place >= 0 && position != place + 1;
        place = std::max(place, position);
        covered = covered * extent;
      }
    }
    // An axis of extent 1 stays behind the one before it, where a broadcast would want it.
    runs.emplace_back(place < 0 && !runs.empty() ? runs.back().first : place, axes);
  }
  std::ranges::sort(runs);
  Ints order;
  for (const auto& run : runs) order.insert(order.end(), run.second.begin(), run.second.end());
  return {Layout::ordered(order), scrambles};
}

Types inferTranspose(const Node& node) {
  return {{node.inputs[0]->dtype(), permuted(node.inputs[0]->shape(), node.get<Ints>("perm"))}};
}

Expr transposeElement(const Node& node, Operands& in, const Exprs& index) {
  return in.load(0, permuted(index, inversePermutation(node.get<Ints>("perm"))));
}

Place transposeDestination(const Node& node, const Place& from) {
  return {permuted(from.index, node.get<Ints>("perm")), from.exists};
}

ViewLayout transposedLayout(const Node& node) {
  return {Layout::ordered(
      permuted(inversePermutation(node.get<Ints>("perm")), node.inputs[0]->type.axisOrder()))};
}

Expr sliceElement(const Node& node, Operands& in, const Exprs& index) {
  Exprs source = node.get<Exprs>("starts");
  for (size_t axis = 0; axis < index.size(); ++axis)
    source[axis] = source[axis] + index[axis] * node.get<Exprs>("steps")[axis];
  return in.load(0, source);
}

// Of a crop or a flip, whose steps are 1 or -1 and so their own inverses.
std::optional<Place> sliceDestination(const Node& node, Place place) {
  const Shape &whole = node.inputs[0]->shape(), &kept = node.output()->shape();
  const auto& steps = node.get<Exprs>("steps");
  if (kept != whole && steps != Exprs(steps.size(), 1)) return std::nullopt;
  for (size_t axis = 0; axis < kept.size(); ++axis) {
    Expr& at = place.index[axis];
    at = (at - node.get<Exprs>("starts")[axis]) * steps[axis];
    if (kept[axis] != whole[axis]) place.exists = place.exists && at >= 0 && at < kept[axis];
  }
  return place;
}

Place overlayDestination(const Node& node, Place place) {
  std::ranges::transform(place.index, node.get<Exprs>("starts"), place.index.begin(), std::plus());
  return place;
}

Expr broadcastElement(const Node& node, Operands& in, const Exprs& index) {
  const Shape& own = node.inputs[0]->shape();
  const auto full = node.output()->shape().end() - std::ssize(own);
  Exprs source = broadcastIndex(index, own);
  for (int axis = 0; axis < std::ssize(own); ++axis) {
    if (max(own[axis], 0) != max(full[axis], 0)) source[axis] = select(eq(own[axis], 1), 0, source[axis]);
  }
  return in.load(0, source);
}

Types inferRepeat(const Node& node) {
  Shape shape = node.inputs[0]->shape();
  std::ranges::transform(shape, node.get<Ints>("factors"), shape.begin(), std::multiplies());
  return {{node.inputs[0]->dtype(), shape}};
}

Expr repeatElement(const Node& node, Operands& in, Exprs index) {
  std::ranges::transform(index, node.get<Ints>("factors"), index.begin(), std::divides());
  return in.load(0, index);
}

Expr padElement(const Node& node, Operands& in, const Exprs& index) {
  Exprs source;
  Expr inside = true;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    const Expr before = node.get<Exprs>("before")[axis];
    const Expr extent = node.inputs[0]->shape()[axis];
    source.push_back(index[axis] - before);
    if (before != 0 || extent != node.output()->shape()[axis])
      inside = inside && source[axis] >= 0 && source[axis] < extent;
  }
  const Expr fill = in.load(1, Exprs(node.inputs[1]->rank(), 0));
  return select(inside, in.load(0, source, inside), fill);
}

Outliers outliersAfterPad(const Node& node) {
  for (int axis = 0; axis < node.output()->rank(); ++axis) {
    const Expr before = node.get<Exprs>("before")[axis];
    if ((before >= 0 && before + node.inputs[0]->shape()[axis] <= node.output()->shape()[axis]) != true)
      return Outliers::MayDrop;
  }
  return Outliers::PassesOn;
}

Types inferConcat(const Node& node) {
  const int64_t axis = node.integer("axis");
  Shape shape = node.inputs[0]->shape();
  shape[axis] = 0;
  for (const Value* part : node.inputs) shape[axis] = abbreviated(shape[axis] + part->shape()[axis]);
  return {{node.inputs[0]->dtype(), shape}};
}

Expr concatElement(const Node& node, Operands& in, const Exprs& index) {
  const int64_t axis = node.integer("axis");
  Exprs source = index;
  Expr value;
  for (int part = 0; part < std::ssize(node.inputs); ++part) {
    const Expr extent = node.inputs[part]->shape()[axis];
    const Expr inside = source[axis] >= 0 && source[axis] < extent;
    const Expr loaded = in.load(part, source, inside);
    value = part == 0 ? loaded : select(inside, loaded, value);
    source[axis] = source[axis] - extent;
  }
  return value;
}

void checkDims(const Node& node) {
  requireOf(node, product(node.get<Exprs>("shape")) == lengthOf<Exprs>(node, "values"),
            "a value for each element");
}

constexpr std::string_view kEachAxis = "an entry for each axis of its input";

void checkTranspose(const Node& node) {
  requireOf(node, std::ranges::is_permutation(node.get<Ints>("perm"), firstAxes(node.inputs[0]->rank())),
            kEachAxis);
}

void checkBroadcast(const Node& node) {
  requireOf(node, lengthOf<Exprs>(node, "shape") >= node.inputs[0]->rank(), kEachAxis);
}

void checkRepeat(const Node& node) {
  const Ints& factors = node.get<Ints>("factors");
  requireOf(node,
            std::ssize(factors) == node.inputs[0]->rank() &&
                std::ranges::all_of(factors, [](int64_t factor) { return factor >= 1; }),
            "a positive factor for each axis of its input");
}

// The rules of an op whose `attributes` each list a size for each axis.
auto listsEachAxis(std::vector<const char*> attributes) {
  return [attributes](const Node& node) {
    for (const char* name : attributes)
      requireOf(node, lengthOf<Exprs>(node, name) == node.inputs[0]->rank(), kEachAxis);
  };
}

void checkOverlay(const Node& node) {
  listsEachAxis({"starts"})(node);
  requireOf(node, node.inputs[1]->rank() == node.inputs[0]->rank(), "a patch of its data's rank");
}

void checkConcat(const Node& node) {
  checkAxis(node);
  for (const Value* part : node.inputs)
    requireOf(node, part->rank() == node.inputs[0]->rank(), "parts of one rank");
}

}  // namespace

OpDefs movementOps() {
  return {
      {.name = "constant", .pattern = Pattern::Constant, .operands = 0, .infer = inferConstant},
      {.name = "dims",
       .pattern = Pattern::View,
       .operands = 0,
       .infer = inferSizes,
       .element = dimsElement,
       .rules = checkDims},
      {.name = "iota",
       .pattern = Pattern::View,
       .operands = 0,
       .infer = inferSizes,
       .element = iotaElement,
       .rules = checkAxis},
      {.name = "reshape",
       .pattern = Pattern::View,
       .operands = 1,
       .infer = inferFromShapeAttr,
       .element = reshapeElement,
       .outliers = always(Outliers::PassesOn),
       .destination = reshapeDestination,
       .layout = reshapedLayout},
      {.name = "transpose",
       .pattern = Pattern::View,
       .operands = 1,
       .infer = inferTranspose,
       .element = transposeElement,
       .rules = checkTranspose,
       .outliers = always(Outliers::PassesOn),
       .destination = transposeDestination,
       .layout = transposedLayout},
      {.name = "slice",
       .pattern = Pattern::View,
       .operands = 1,
       .infer = inferFromShapeAttr,
       .element = sliceElement,
       .rules = listsEachAxis({"shape", "starts", "steps"}),
       .destination = sliceDestination},
      {.name = "broadcast",
       .pattern = Pattern::View,
       .operands = 1,
       .infer = inferFromShapeAttr,
       .element = broadcastElement,
       .rules = checkBroadcast,
       .outliers = always(Outliers::PassesOn),
       .readsOnce = always(false)},
      {.name = "repeat",
       .pattern = Pattern::View,
       .operands = 1,
       .infer = inferRepeat,
       .element = repeatElement,
       .rules = checkRepeat,
       .outliers = always(Outliers::PassesOn),
       .readsOnce = always(false)},
      {.name = "pad",
       .pattern = Pattern::Movement,
       .operands = 2,
       .infer = inferFromShapeAttr,
       .element = padElement,
       .rules = listsEachAxis({"shape", "before"}),
       .outliers = outliersAfterPad},
      {.name = "overlay",
       .pattern = Pattern::Movement,
       .operands = 2,
       .infer = inferLikeInput,
       .rules = checkOverlay,
       .destination = overlayDestination,
       .updates = true},
      {.name = "concat",
       .pattern = Pattern::Movement,
       .operands = Arity::atLeast(1),
       .infer = inferConcat,
       .element = concatElement,
       .rules = checkConcat,
       .outliers = always(Outliers::PassesOn)},
  };
}

namespace ops {

Val reshape(Val x, Shape shape) {
  if (shape == x.shape()) return x;
  const Expr fits = kiln::eq(product(x.shape()), product(shape));
  if (fits == false) fail("cannot reshape {} to {}", toString(x.shape()), toString(shape));
  x.builder().require(fits, "cannot reshape {} elements to {}", {product(x.shape()), product(shape)});
  return x.builder().add("reshape", {x}, {{"shape", std::move(shape)}});
}

Val transpose(Val x, Ints perm) {
  if (!std::ranges::is_permutation(perm, firstAxes(x.rank()))) {
    fail("[{}] is not a permutation of the {} axes", join(perm, ", "), x.rank());
  }
  return std::ranges::is_sorted(perm) ? x : x.builder().add("transpose", {x}, {{"perm", std::move(perm)}});
}

Val slice(Val x, Exprs starts, Exprs steps, Shape shape) {
  if (shape == x.shape() && starts == Exprs(x.rank(), 0) && steps == Exprs(x.rank(), 1)) return x;
  return x.builder().add(
      "slice", {x},
      {{"starts", std::move(starts)}, {"steps", std::move(steps)}, {"shape", std::move(shape)}});
}

Val box(Val x, Exprs starts, Shape shape) {
  return slice(x, std::move(starts), Exprs(x.rank(), 1), std::move(shape));
}

Val sliceAxis(Val x, int64_t axis, Expr start, Expr size) {
  return box(x, withDim(Exprs(x.rank(), 0), axis, start), withDim(x.shape(), axis, size));
}

Val broadcast(Val x, Shape shape) {
  if (shape == x.shape()) return x;
  if (x.rank() > std::ssize(shape)) fail("cannot broadcast {} to {}", toString(x.shape()), toString(shape));
  auto full = shape.end() - x.rank();
  for (const Expr own : x.shape()) {
    x.builder().require(kiln::eq(own, *full) || kiln::eq(own, 1), "cannot broadcast size {} to {}",
                        {own, *full});
    ++full;
  }
  return x.builder().add("broadcast", {x}, {{"shape", std::move(shape)}});
}

Val repeat(Val x, Ints factors) {
  if (elementCount(factors) == 1) return x;
  if (const Node* inner = x->producedBy("repeat")) {
    std::ranges::transform(factors, inner->get<Ints>("factors"), factors.begin(), std::multiplies());
    x = x.builder().wrap(inner->inputs[0]);
  }
  return x.builder().add("repeat", {x}, {{"factors", std::move(factors)}});
}

Val pad(Val x, Val fill, Exprs before, const Exprs& after) {
  requireSameDType({x, fill});
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(before[axis] + x.dim(axis) + after[axis]);
    x.builder().require(shape[axis] >= 0, "padding leaves an axis with size {}", {shape[axis]});
  }
  if (shape == x.shape() && before == Exprs(x.rank(), 0)) return x;
  return x.builder().add("pad", {x, reshape(fill, {})},
                         {{"before", std::move(before)}, {"shape", std::move(shape)}});
}

Val overlay(Val data, Val patch, Exprs starts) {
  requireSameDType({data, patch});
  return data.builder().add("overlay", {data, patch}, {{"starts", std::move(starts)}});
}

Val concat(const Vals& parts, int64_t axis) {
  requireSameDType(parts);
  const Val first = parts[0];
  // Of sizes that only a guard makes equal, the shorter formula is kept. In a U-Net that is the skip
  // connection's, which can then be written in place.
  const auto length = [](Expr size) { return size.isConst() ? 0 : size->length; };
  Shape shape = first.shape();
  for (const Val& part : parts) {
    if (part.rank() != first.rank())
      fail("cannot join {} and {}: their ranks differ", toString(first.shape()), toString(part.shape()));
    for (int other = 0; other < first.rank(); ++other) {
      if (other == axis) continue;
      first.builder().require(kiln::eq(first.dim(other), part.dim(other)),
                              "cannot join tensors of sizes {} and {} on axis {}",
                              {first.dim(other), part.dim(other), other});
      shape[other] = std::ranges::min(shape[other], part.dim(other), {}, length);
    }
  }
  Vals kept;
  for (const Val& part : parts) {
    if (part.dim(axis) == 0) continue;
    kept.push_back(
        slice(part, Exprs(first.rank(), 0), Exprs(first.rank(), 1), withDim(shape, axis, part.dim(axis))));
  }
  if (kept.size() <= 1) return kept.empty() ? first : kept[0];
  return first.builder().add("concat", kept, {{"axis", axis}});
}

}  // namespace ops
}  // namespace kiln
