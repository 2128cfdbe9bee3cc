#include "lib/onnx/ops/loops.h"

#include <algorithm>

#include "lib/onnx/limits.h"
#include "lib/onnx/ops/idioms.h"
#include "lib/support/error.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kTypicalTrips = 32;

bool isTrue(Region& region, Val condition) {
  return region.facts.isConstant(condition.value()) && region.facts.valueOf(condition.value()).getInt(0) != 0;
}

// Gives a symbol to each size that a trip changes. Returns whether there was a new one.
bool loosen(std::vector<Shape>& shapes, const Vals& initial, const Vals& next) {
  bool changed = false;
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (int axis = 0; axis < initial[i].rank() && next[i].rank() == initial[i].rank(); ++axis) {
      Expr& dim = shapes[i][axis];
      if (dim != initial[i].dim(axis) || dim == next[i].dim(axis)) continue;
      dim = makeSymbol("carried_size", {0, kMaxSize}, typicalValue(next[i].dim(axis)));
      changed = true;
    }
  }
  return changed;
}

}  // namespace

Vals repeat(Region& outer, Expr count, const Vals& carried, const Trip& trip) {
  return repeatWhile(outer, count, outer.g.scalar(DType::Bool, 1), carried,
                     [&](Region& body, Expr step, const Vals& state) {
                       return joined({body.g.scalar(DType::Bool, 1)}, trip(body, step, state));
                     });
}

Vals repeatWhile(Region& outer, Expr count, Val condition, const Vals& carried, const Trip& trip) {
  const Expr step = makeSymbol("step", {0, std::clamp<int64_t>(count->range.max, 0, kMaxSize)},
                               std::clamp<int64_t>(typicalValue(count), 0, kTypicalTrips));
  std::vector<Shape> shapes;
  for (const Val& value : carried) shapes.push_back(value.shape());
  while (true) {
    Region body(&outer);
    body.loopSteps.push_back(step);
    Vals state;
    body.g.param({DType::Bool, {}});
    for (size_t i = 0; i < carried.size(); ++i)
      state.push_back(body.g.param({carried[i].dtype(), shapes[i]}));
    const Vals results = trip(body, step, state);
    if (results.size() <= carried.size()) fail("the body returns fewer values than the loop carries");
    if (loosen(shapes, carried, {results.begin() + 1, results.end()})) continue;

    const Val goesOn = reshape(cast(results[0], DType::Bool), {});
    body.graph.results = {goesOn.value()};
    for (size_t i = 1; i < results.size(); ++i) body.graph.results.push_back(results[i].value());
    if (isTrue(outer, condition) && isTrue(body, goesOn)) {
      body.graph.params.erase(body.graph.params.begin());
      body.graph.results.erase(body.graph.results.begin());
      return loop(outer.g, step, count, false, carried, body.captures(), std::move(body.graph));
    }
    const Vals outputs = loop(outer.g, step, count, true, joined({condition}, carried), body.captures(),
                              std::move(body.graph));
    return {outputs.begin() + 1, outputs.end()};
  }
}

}  // namespace kiln::frontend
