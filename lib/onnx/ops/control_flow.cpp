// If, Loop and Scan.
#include "lib/onnx/forms.h"
#include "lib/onnx/limits.h"
#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

Items itemsOf(const Vals& tensors) { return {tensors.begin(), tensors.end()}; }

Vals tensorsOf(const Items& items) {
  Vals tensors;
  for (const Item& item : items) {
    if (!item.tensor.defined())
      fail("the body returns a sequence or an empty optional where a tensor is needed");
    tensors.push_back(item.tensor);
  }
  return tensors;
}

// Each tensor among the items, in sequences too.
std::vector<Val*> leavesOf(Items& items) {
  std::vector<Val*> leaves;
  for (Item& item : items) {
    if (item.tensor.defined()) leaves.push_back(&item.tensor);
    if (item.stacked.defined()) leaves.push_back(&item.stacked);
    for (size_t i = 0; item.sequence && i < item.sequence->size(); ++i)
      leaves.push_back(&(*item.sequence)[i]);
  }
  return leaves;
}

// Whether one core node can stand for either item.
bool haveSameForm(const Item& a, const Item& b) {
  if (a.earlierTrips != b.earlierTrips || a.stacked.defined() != b.stacked.defined()) return false;
  if (a.sequence && b.sequence)
    return std::ranges::equal(*a.sequence, *b.sequence, {}, &Val::rank, &Val::rank);
  if (a.tensor.defined() && b.tensor.defined()) return a.tensor.rank() == b.tensor.rank();
  return !a.present() && !b.present();
}

Val conditionOf(Call& call, int index) {
  const Val condition = call.scalar(index);
  if (condition.dtype() != DType::Bool) fail("a condition must be bool, not {}", nameOf(condition.dtype()));
  return condition;
}

Outputs ifOp(Call& call) {
  const Val condition = conditionOf(call, 0);
  const SourceGraph& thenSource = call.graph("then_branch");
  const SourceGraph& elseSource = call.graph("else_branch");
  if (thenSource.outputs.size() != elseSource.outputs.size())
    fail("the branches differ in their number of outputs");
  if (const std::optional<Tensor> known = call.known(condition)) {
    return Scope(call.scope, call.scope.region()).run(known->getInt(0) != 0 ? thenSource : elseSource, {});
  }
  // Both regions take the same parameters, so each brings in what the other does.
  Region then(&call.scope.region());
  Region otherwise(&call.scope.region());
  Items results = Scope(call.scope, then).run(thenSource, {});
  for (const Val& capture : then.captures()) otherwise.bring(capture);
  Items others = Scope(call.scope, otherwise).run(elseSource, {});
  for (const Val& capture : otherwise.captures()) then.bring(capture);
  if (!std::ranges::equal(results, others, haveSameForm)) {
    const auto isTensor = [](const Item& item) { return item.tensor.defined(); };
    if (call.scope.state().ifHasForms && std::ranges::all_of(joined(results, others), isTensor)) {
      call.scope.state().madeForms = true;
      const Expr holds = !eq(call.countIn(cast(condition, DType::I64)), 0);
      return eitherOf(
          call.scope, holds, [&](Scope& scope) { return scope.run(thenSource, {}); },
          [&](Scope& scope) { return scope.run(elseSource, {}); });
    }
    call.needConstant(condition, "the branches' results differ in rank or in length, so the condition");
  }
  for (const Val* leaf : leavesOf(results)) then.graph.results.push_back(leaf->value());
  for (const Val* leaf : leavesOf(others)) otherwise.graph.results.push_back(leaf->value());
  const Vals outputs = ifElse(condition, then.captures(), std::move(then.graph), std::move(otherwise.graph));
  size_t next = 0;
  for (Val* leaf : leavesOf(results)) *leaf = outputs[next++];
  return results;
}

// Runs the loop at compile time, in `scope`, so that its body may do anything with sequences and optionals.
Items unrollLoop(Call& call, Scope& scope, Items state, bool watchesCondition) {
  const SourceGraph& body = call.graph("body");
  Region& region = scope.region();
  const auto valueOf = [&](Val x) {
    const Val scalar = reshape(region.bring(x), {});
    if (region.facts.isConstant(scalar.value())) return region.facts.valueOf(scalar.value()).getInt(0);
    Call::needConstant(region, scalar, "the trip count of a loop that does more to a sequence than append");
  };
  for (Item& item : state) item = scope.bring(item);
  const int64_t limit = call.has(0) ? valueOf(call.input(0)) : INT64_MAX;
  const auto carried = std::ssize(state);
  if (std::ssize(body.outputs) <= carried) fail("the body returns fewer values than the loop carries");
  std::vector<Vals> stacks(body.outputs.size() - 1 - carried);
  bool goesOn = !call.has(1) || valueOf(call.input(1)) != 0;
  for (int64_t trip = 0; trip < limit && goesOn; ++trip) {
    if (trip == kMaxListLength)
      fail("a loop over sequences makes more than Kiln's limit of {} trips", kMaxListLength);
    const Items arguments = joined({region.g.dim(trip), region.g.scalar(DType::Bool, 1)}, state);
    const Items results = Scope(scope, region).run(body, arguments);
    goesOn = !watchesCondition || valueOf(tensorsOf({results[0]})[0]) != 0;
    state.assign(results.begin() + 1, results.begin() + 1 + carried);
    const Vals stacked = tensorsOf({results.begin() + 1 + carried, results.end()});
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(stacked[i]);
  }
  for (const Vals& parts : stacks) {
    if (parts.empty()) fail("a loop over sequences that makes no trip has nothing to stack");
    state.emplace_back(stack(parts, 0));
  }
  return state;
}

// A loop that runs with the module. What each trip appends to a sequence is one more value for it to stack.
class RunTimeLoop {
 public:
  RunTimeLoop(Call& call, Items initial, bool watchesCondition)
      : call_(call), initial_(std::move(initial)), watchesCondition_(watchesCondition) {}

  Items run() {
    const Expr limit = call_.has(0) ? call_.integersIn(call_.scalar(0))[0] : kMaxSize;
    const Exprs& uneven = call_.scope.state().unevenLengths;
    if (std::ranges::find(uneven, limit) == uneven.end() || !alwaysGoesOn())
      return trips(min(limit, kMaxSize));
    return afterLastTrip(trips(limit - 1), limit - 1);
  }

 private:
  bool isTrue(Val condition) const {
    const std::optional<Tensor> known = call_.known(condition);
    return known && known->getInt(0) != 0;
  }

  bool alwaysGoesOn() const { return !call_.has(1) || isTrue(conditionOf(call_, 1)); }

  // A loop over the parts of a split makes its last trip apart, since that part has a shape of its own.
  Items afterLastTrip(Items outputs, Expr step) const {
    const auto carried = std::ssize(initial_);
    const Items arguments = joined({call_.g.dim(step), call_.g.scalar(DType::Bool, 1)},
                                   Items(outputs.begin(), outputs.begin() + carried));
    const Items results = Scope(call_.scope, call_.scope.region()).run(call_.graph("body"), arguments);
    if (watchesCondition_ && !isTrue(tensorsOf({results[0]})[0]))
      call_.needConstant(call_.scalar(0), "the trip count of a loop over a split that may stop early");
    for (int64_t i = 0; i < std::ssize(outputs); ++i) {
      const Item& last = results[i + 1];
      outputs[i] = i < carried ? last : concat({outputs[i].tensor, unsqueeze(tensorsOf({last})[0], 0)}, 0);
      if (last.stacked.defined())
        call_.scope.state().unevenLengths.push_back(last.stacked.dim(0) + std::ssize(*last.sequence));
    }
    return outputs;
  }

  Items trips(Expr limit) {
    const Val condition = call_.has(1) ? conditionOf(call_, 1) : call_.g.scalar(DType::Bool, 1);
    Items tensors = initial_;
    std::erase_if(tensors, [](const Item& item) { return item.sequence.has_value(); });
    const Vals results =
        repeatWhile(call_.scope.region(), limit, condition, tensorsOf(tensors),
                    [&](Region& body, Expr step, const Vals& state) { return trip(body, step, state); });
    auto carried = results.begin(), stacks = carried + std::ssize(tensors);
    Items outputs = initial_;
    for (Item& output : outputs) {
      if (!output.sequence) {
        output = *carried++;
        continue;
      }
      const Val appended = mergeAxes(*stacks++, 0, 2);
      const Val before = stackedElements(output);
      output.stacked = before.defined() ? concat({before, appended}, 0) : appended;
      output.sequence->clear();
    }
    return joined(outputs, itemsOf({stacks, results.end()}));
  }

  Vals trip(Region& body, Expr step, const Vals& state) const {
    const Val yes = body.g.scalar(DType::Bool, 1);
    Items arguments = {body.g.dim(step), yes};
    for (auto carried = state.begin(); const Item& item : initial_) {
      arguments.push_back(item.sequence ? Item::sequenceOf({}) : *carried++);
      if (item.sequence) arguments.back().earlierTrips = &item;
    }
    const Items results = Scope(call_.scope, body).run(call_.graph("body"), arguments);
    if (results.size() <= initial_.size()) fail("the body returns fewer values than the loop carries");
    Items next = {watchesCondition_ ? results[0] : yes}, stacks;
    for (size_t i = 0; i < initial_.size(); ++i) {
      const Item& result = results[i + 1];
      if (!initial_[i].sequence) {
        next.push_back(result);
      } else if (result.earlierTrips != &initial_[i] ||
                 !stacks.emplace_back(stackedElements(result)).present()) {
        fail("the body must append to each sequence that the loop carries");
      }
    }
    return tensorsOf(
        joined(joined(next, stacks), {results.begin() + 1 + std::ssize(initial_), results.end()}));
  }

  Call& call_;
  Items initial_;
  bool watchesCondition_;
};

Outputs loopOp(Call& call) {
  // With a trip count and no condition it is a plain for loop.
  const bool watchesCondition = call.has(1) || !call.has(0);
  Items initial;
  for (int i = 2; i < call.inputCount(); ++i) initial.push_back(call.item(i));
  if (std::ranges::all_of(initial, [](const Item& item) { return item.tensor.defined(); }))
    return RunTimeLoop(call, initial, watchesCondition).run();
  try {
    Region scratch(&call.scope.region());  // A try that fails must leave none of its guards behind.
    Scope trial(call.scope, scratch);
    unrollLoop(call, trial, initial, watchesCondition);
  } catch (const UserError& whyNotUnrolled) {
    try {
      return RunTimeLoop(call, initial, watchesCondition).run();
    } catch (const UserError& error) {
      if (std::string_view(whyNotUnrolled.what()).find("trip count") == std::string_view::npos)
        fail("{}", whyNotUnrolled.what());
      fail("{}; as it is, {}", whyNotUnrolled.what(), error.what());
    }
  }
  return unrollLoop(call, call.scope, initial, watchesCondition);
}

// Walks along axis 0 of each of `scanned`, for `length` steps.
Vals scanRows(Call& call, Region& outer, const Vals& state, const Vals& scanned, const Ints& backwards,
              Expr length) {
  return repeat(outer, length, state, [&](Region& body, Expr step, Vals arguments) {
    for (size_t i = 0; i < scanned.size(); ++i) {
      arguments.push_back(pick(body.bring(scanned[i]), 0, backwards[i] != 0 ? length - 1 - step : step));
    }
    return tensorsOf(Scope(call.scope, body).run(call.graph("body"), itemsOf(arguments)));
  });
}

// The inputs from `first` on, as the state and the tensors to scan.
std::pair<Vals, Vals> scanOperands(Call& call, int first, int leastRank) {
  const int64_t states = call.inputCount() - first - call.positive("num_scan_inputs");
  if (states < 0) fail("num_scan_inputs is more than the node has inputs");
  std::pair<Vals, Vals> operands;
  for (int i = first; i < call.inputCount(); ++i) {
    const bool isState = i - first < states;
    (isState ? operands.first : operands.second)
        .push_back(call.inputOfRank(i, leastRank - (isState ? 1 : 0)));
  }
  return operands;
}

// At opset 8 everything has a batch axis first, and each sequence has its own length.
Outputs batchedScan(Call& call) {
  const auto [state, scanned] = scanOperands(call, 1, 2);
  const Ints backwards = call.intsFrom("directions", scanned.size(), 0);
  const Shape extents = dimsOf(scanned[0], 0, 2);
  const Val lengths = call.has(0) ? expectShape(call.input(0), {extents[0]}, "sequence_lens") : Val();
  return repeat(call.scope.region(), extents[0], {}, [&](Region& body, Expr sample, const Vals&) {
    const auto rowsOf = [&](Vals tensors, int shared) {
      for (Val& x : tensors) {
        const Shape shape = joined(dimsOf(scanned[0], 0, shared), dimsOf(x, shared));
        x = pick(expectShape(body.bring(x), shape, "an input"), 0, sample);
      }
      return tensors;
    };
    const Expr length = lengths.defined() ? body.sizesIn(rowsOf({lengths}, 1)[0], true)[0] : extents[1];
    body.g.require(length <= extents[1], "a sequence's length is {}, but the input holds {}",
                   {length, extents[1]});
    Vals results = scanRows(call, body, rowsOf(state, 1), rowsOf(scanned, 2), backwards, length);
    for (size_t i = state.size(); i < results.size(); ++i)
      results[i] = padAxis(results[i], 0, 0, extents[1] - length);
    return results;
  });
}

Outputs scan(Call& call) {
  if (call.opset < 9) return batchedScan(call);
  auto [state, scanned] = scanOperands(call, 0, 1);
  const auto axesOf = [&](std::string_view name, size_t count) {
    return call.has(name) ? call.intsFrom(name, count, -kMaxRank) : Ints(count, 0);
  };
  const Ints inputAxes = axesOf("scan_input_axes", scanned.size());
  for (size_t i = 0; i < scanned.size(); ++i) {
    const Val rows = moveAxis(scanned[i], normalizedAxis(inputAxes[i], scanned[i].rank()), 0);
    scanned[i] =
        i == 0 ? rows : expectShape(rows, withDim(rows.shape(), 0, scanned[0].dim(0)), "a scanned input");
  }
  const Ints backwards = call.intsFrom("scan_input_directions", scanned.size(), 0);
  Vals results = scanRows(call, call.scope.region(), state, scanned, backwards, scanned[0].dim(0));
  const size_t stacks = results.size() - state.size();
  const Ints outputAxes = axesOf("scan_output_axes", stacks);
  const Ints prepends = call.intsFrom("scan_output_directions", stacks, 0);
  for (size_t i = 0; i < stacks; ++i) {
    Val& y = results[state.size() + i];
    y = moveAxis(prepends[i] != 0 ? reversed(y, 0) : y, 0, normalizedAxis(outputAxes[i], y.rank()));
  }
  return results;
}

}  // namespace

OnnxOps controlFlowOps() {
  return {
      {"If", 1, ifOp, "Results may differ in rank only if later nodes restore one rank."},
      {"Loop", 1, loopOp,
       "Carried values may change size, not rank. A constant trip count, unless it only appends tensors of "
       "one shape to each sequence; over the parts of a split, the last may differ."},
      {"Scan", 8, scan},
  };
}

}  // namespace kiln::frontend
