// If, Loop and Scan.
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
    for (size_t i = 0; item.sequence && i < item.sequence->size(); ++i)
      leaves.push_back(&(*item.sequence)[i]);
  }
  return leaves;
}

// Whether one core node can stand for either item.
bool haveSameForm(const Item& a, const Item& b) {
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
    call.needConstant(condition, "the branches' results differ in rank or in length, so the condition");
  }
  for (const Val* leaf : leavesOf(results)) then.graph.results.push_back(leaf->value());
  for (const Val* leaf : leavesOf(others)) otherwise.graph.results.push_back(leaf->value());
  const Vals outputs = ifElse(condition, then.captures(), std::move(then.graph), std::move(otherwise.graph));
  size_t next = 0;
  for (Val* leaf : leavesOf(results)) *leaf = outputs[next++];
  return results;
}

// A loop that carries a sequence or an optional runs at compile time.
Outputs unrollLoop(Call& call, const SourceGraph& body, Items state, bool watchesCondition) {
  const auto valueOf = [&](Val x) {
    return call.constantInts(reshape(x, {}), "the trip count of a loop over sequences")[0];
  };
  const int64_t limit = call.has(0) ? valueOf(call.input(0)) : INT64_MAX;
  const auto carried = std::ssize(state);
  if (std::ssize(body.outputs) <= carried) fail("the body returns fewer values than the loop carries");
  std::vector<Vals> stacks(body.outputs.size() - 1 - carried);
  bool goesOn = !call.has(1) || valueOf(call.input(1)) != 0;
  for (int64_t trip = 0; trip < limit && goesOn; ++trip) {
    if (trip == kMaxListLength)
      fail("a loop over sequences makes more than Kiln's limit of {} trips", kMaxListLength);
    const Items arguments = joined({call.g.dim(trip), call.g.scalar(DType::Bool, 1)}, state);
    const Items results = Scope(call.scope, call.scope.region()).run(body, arguments);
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

Outputs loopOp(Call& call) {
  const SourceGraph& source = call.graph("body");
  // With a trip count and no condition it is a plain for loop.
  const bool watchesCondition = call.has(1) || !call.has(0);
  Items initial;
  for (int i = 2; i < call.inputCount(); ++i) initial.push_back(call.item(i));
  if (!std::ranges::all_of(initial, [](const Item& item) { return item.tensor.defined(); })) {
    return unrollLoop(call, source, initial, watchesCondition);
  }
  const Expr limit = call.has(0) ? min(call.integersIn(call.scalar(0))[0], kMaxSize) : kMaxSize;
  const Val condition = call.has(1) ? conditionOf(call, 1) : call.g.scalar(DType::Bool, 1);
  return repeatWhile(
      call.scope.region(), limit, condition, tensorsOf(initial),
      [&](Region& body, Expr step, const Vals& state) {
        const Val yes = body.g.scalar(DType::Bool, 1);
        Vals results =
            tensorsOf(Scope(call.scope, body).run(source, itemsOf(joined({body.g.dim(step), yes}, state))));
        if (!watchesCondition && !results.empty()) results[0] = yes;
        return results;
      });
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
      {"If", 1, ifOp, "A constant condition if the branches' results differ in rank."},
      {"Loop", 1, loopOp,
       "Carried values may change size, not rank. A constant trip count if it carries a sequence."},
      {"Scan", 8, scan},
  };
}

}  // namespace kiln::frontend
