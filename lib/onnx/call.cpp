#include "lib/onnx/call.h"

#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/onnx/limits.h"
#include "lib/support/text.h"

namespace kiln::frontend {

Call::Call(Scope& scope, const SourceNode& node, int64_t opset, Items inputs)
    : scope(scope),
      g(scope.region().g),
      opset(opset),
      node_(node),
      inputs_(std::move(inputs)),
      inputsRead_(inputs_.size()),
      attributes_(scope.attributesOf(node)) {}

Item Call::item(int index) {
  if (index >= inputCount()) return {};
  inputsRead_[index] = true;
  return inputs_[index];
}

Val Call::input(int index) {
  const Item given = item(index);
  if (given.sequence) fail("input '{}' is a sequence, but must be a tensor", node_.inputs[index]);
  if (!given.present()) fail("input {} is missing", index);
  return given.tensor;
}

Val Call::inputOfRank(int index, int least, int most) {
  const Val x = input(index);
  if (x.rank() < least || x.rank() > most) {
    const std::string upTo = most == least       ? ""
                             : most == INT32_MAX ? " or more"
                                                 : fmt::format(" to {}", most);
    fail("input '{}' has shape {}, but must have rank {}{}", node_.inputs[index], toString(x.shape()), least,
         upTo);
  }
  return x;
}

Val Call::scalar(int index) {
  const Val x = input(index);
  if (eq(x->type.size(), 1) == false) {
    fail("input '{}' has shape {}, but must have one element", node_.inputs[index], toString(x.shape()));
  }
  return ops::reshape(x, {});
}

Vals Call::inputs() {
  Vals all = {input(0)};
  for (int i = 1; i < inputCount(); ++i) all.push_back(input(i));
  return all;
}

Item Call::anySequence(int index) {
  Item given = item(index);
  if (!given.sequence) fail("input {} must be a sequence", index);
  if (given.earlierTrips != nullptr) fail("it reads a sequence that the loop is still building");
  return given;
}

Vals Call::sequence(int index) {
  const Item given = anySequence(index);
  if (given.stacked.defined()) needConstant(g.dim(given.stacked.dim(0)), "the length of this sequence");
  return *given.sequence;
}

std::optional<Tensor> Call::known(Val x) const {
  Facts& facts = scope.region().facts;
  return facts.isConstant(x.value()) ? std::optional(facts.valueOf(x.value())) : std::nullopt;
}

Val Call::folded(Val x) const {
  const std::optional<Tensor> value = known(x);
  return value ? g.constant(*value) : x;
}

void Call::needConstant(const Region& region, Val x, std::string_view what) {
  const Names inputs = region.inputsBehind(x);
  if (inputs.empty()) {
    fail("{} must be known at compile time; pin the sizes that it depends on with --dim or --input-shape",
         what);
  }
  fail("{} must be known at compile time; add {}", what,
       join(inputs, " ", [](const std::string& name) { return "--const " + name + "=FILE"; }));
}

Ints Call::constantInts(Val x, std::string_view what) const {
  if (x->type.size() == 0) return {};
  if (x->type.size().isConst() && x->type.size().value() > kMaxListLength) fail("{} are too many", what);
  const std::optional<Tensor> value = known(x);
  if (!value) needConstant(x, what);
  return value->toInts();
}

Exprs Call::sizesIn(Val x, bool counts) const {
  const std::string what = x->name.empty() ? "a list of sizes" : "'" + x->name + "'";
  if (isFloat(x.dtype())) fail("{} must hold integers, not {}", what, nameOf(x.dtype()));
  if (!isStatic(x.shape())) needConstant(x, "the length of " + what);
  if (x->type.size().value() > kMaxListLength)
    fail("{} is longer than Kiln's limit of {}", what, kMaxListLength);
  return scope.region().sizesIn(x, counts);
}

Exprs Call::integersIn(Val x) const {
  Exprs values = sizesIn(x, false);
  // Exporters write the extremes of int64 for "the end". These are as good, and leave room for arithmetic.
  for (Expr& value : values) {
    if (value.isConst()) value = std::clamp(value.value(), -Range::kUnbounded / 2, Range::kUnbounded / 2);
  }
  return values;
}

Exprs Call::countsIn(Val x) const {
  Exprs counts = sizesIn(x, true);
  for (const Expr count : counts) g.require(count >= 0, "a size must not be negative, but is {}", {count});
  return counts;
}

Expr Call::countIn(Val x) const { return countsIn(x->type.size() == 1 ? x : ops::reshape(x, {}))[0]; }

template <typename T>
T Call::get(std::string_view name, std::optional<T> fallback, std::string_view kind) {
  const auto found = attributes_.find(name);
  if (found == attributes_.end()) {
    if (!fallback) fail("attribute '{}' is missing", name);
    return *fallback;
  }
  ignore(name);
  if (!std::holds_alternative<T>(found->second)) fail("attribute '{}' must be {}", name, kind);
  return std::get<T>(found->second);
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> fallback) {
  return get(name, fallback, "an integer");
}
double Call::real(std::string_view name, std::optional<double> fallback) {
  return get(name, fallback, "a float");
}
std::string Call::text(std::string_view name, std::optional<std::string> fallback) {
  return get(name, std::move(fallback), "a string");
}
Ints Call::ints(std::string_view name, std::optional<Ints> fallback) {
  return get(name, std::move(fallback), "a list of integers");
}
Reals Call::reals(std::string_view name, std::optional<Reals> fallback) {
  return get(name, std::move(fallback), "a list of floats");
}
Names Call::texts(std::string_view name, std::optional<Names> fallback) {
  return get(name, std::move(fallback), "a list of strings");
}
Tensor Call::tensor(std::string_view name) { return get<LazyTensor>(name, {}, "a tensor")(); }
const SourceGraph& Call::graph(std::string_view name) {
  return *get<std::shared_ptr<SourceGraph>>(name, {}, "a graph");
}

int64_t Call::positive(std::string_view name, std::optional<int64_t> fallback) {
  const int64_t value = integer(name, fallback);
  if (value < 1 || value > kMaxSize) fail("attribute '{}' is {}, but must be a positive size", name, value);
  return value;
}

std::string Call::choice(std::string_view name, const Names& choices) {
  std::string value = text(name, choices[0]);
  if (std::ranges::count(choices, value) == 0) {
    fail("attribute '{}' is '{}', but must be one of {}", name, value, join(choices, ", "));
  }
  return value;
}

Ints Call::intsFrom(std::string_view name, size_t count, int64_t least) {
  Ints values = ints(name, Ints());
  if (values.empty()) values.assign(count, least);
  if (values.size() != count)
    fail("attribute '{}' has {} values, but must have {}", name, values.size(), count);
  for (const int64_t value : values) {
    if (value < least || value > kMaxSize)
      fail("attribute '{}' holds {}, which is out of range", name, value);
  }
  return values;
}

DType Call::dtype(std::string_view name, std::optional<DType> fallback) {
  const int64_t elementType = fallback ? integer(name, 0) : integer(name);
  return fallback && elementType == 0 ? *fallback : dtypeOf(elementType);
}

int64_t Call::axis(int rank, std::optional<int64_t> fallback) {
  return normalizedAxis(integer("axis", fallback), rank);
}

std::optional<Ints> Call::movedInts(std::string_view name, int index, int64_t since) {
  if (opset < since) return has(name) ? std::optional(ints(name)) : std::nullopt;
  return has(index) ? std::optional(constantInts(input(index), "the " + std::string(name))) : std::nullopt;
}

void Call::checkEverythingWasRead() const {
  for (const auto& [name, attribute] : attributes_) {
    if (!attributesRead_.contains(name))
      fail("attribute '{}' is not supported here at opset {}", name, opset);
  }
  for (int i = 0; i < inputCount(); ++i) {
    if (!inputsRead_[i] && inputs_[i].present()) {
      fail("input {} ('{}') is not supported here at opset {}", i, node_.inputs[i], opset);
    }
  }
}

int64_t normalizedAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Ints normalizedAxes(Ints axes, int64_t rank) {
  std::set<int64_t> seen;
  for (int64_t& axis : axes) {
    axis = normalizedAxis(axis, rank);
    if (!seen.insert(axis).second) fail("axis {} is listed twice", axis);
  }
  return axes;
}

}  // namespace kiln::frontend
