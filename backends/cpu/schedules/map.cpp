// The generic map emitter. The innermost axes are merged into one run and vectorised; the others make rows.
#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/window.h"

namespace kiln::cpu {
namespace {

// Roughly the arithmetic, in elements, that makes a task worth handing to a thread.
constexpr int64_t kGrain = 8192;

struct Walk {
  Ints order;
  Shape outer, inner;

  Walk(const TensorType& domain, size_t merged) : order(domain.axisOrder()) {
    const Shape extents = permuted(domain.shape, order);
    outer.assign(extents.begin(), extents.end() - merged);
    inner.assign(extents.end() - merged, extents.end());
  }

  Exprs indexAt(Expr row, Expr position) const {
    Exprs index = unflatten(row, outer);
    for (const Expr e : unflatten(position, inner)) index.push_back(e);
    return permuted(index, inversePermutation(order));
  }
};

bool dividesLanes(Expr e) {
  if (e->lanes == 1 || (e->dtype != DType::Index && e->dtype != DType::Bool && e->op != Op::Cast))
    return false;
  return e->op == Op::Div || e->op == Op::Mod || std::ranges::any_of(e->args, dividesLanes);
}

// The gathers, scatters and divisions in each lane that the body has over this walk's run, found by emitting
// it.
int countLanewiseSteps(const Walk& walk, int lanes, const Backend::MapBody& body) {
  LoopBuilder trial;
  const Expr vector = makeCounter("vector", ceilDiv(product(walk.inner), lanes));
  body(trial, walk.indexAt(makeCounter("row", product(walk.outer)), vector * lanes + laneIndex(lanes)), true);
  int count = 0;
  kiln::walk(trial.finish(), [&](const Stmt& statement) {
    for (const Access& access : accessesOf(statement)) count += access.isContiguous() ? 0 : 1;
    count += static_cast<int>(std::ranges::count_if(operandsOf(statement), dividesLanes));
  });
  return count;
}

// Merges as many axes as it can without making any access worse.
Walk chooseWalk(const TensorType& domain, int lanes, const Backend::MapBody& body) {
  size_t merged = 0;
  while (merged < domain.shape.size() && product(Walk(domain, merged).inner) == 1) ++merged;
  if (lanes == 1) return {domain, domain.shape.size()};
  const int least = countLanewiseSteps({domain, merged}, lanes, body);
  while (merged < domain.shape.size() &&
         countLanewiseSteps({domain, merged + 1}, lanes, body) <= (least > 0 ? least - 1 : 0))
    ++merged;
  return {domain, merged};
}

// A body with loops, such as a pool's, takes several registers at a time. They share its index arithmetic,
// and do not wait on each other.
int widened(int lanes, const Walk& walk, const Backend::MapBody& body) {
  for (const int registers : {4, 2}) {
    const int wider = registers * lanes;
    if (product(walk.inner) % wider == 0 && countLanewiseSteps(walk, wider, body) == 0) return wider;
  }
  return lanes;
}

// Whether each channel of a channels-last tensor has windows of its own, as in a pool, and comes from afar.
bool streamsWindows(const Kernel& kernel, const TensorType& domain) {
  const Node& node = kernel.node;
  return node.op->inputBox && Window::of(node).rank() == domain.rank() && domain.rank() > 2 &&
         innermostAxis(domain) == 1 &&
         trafficCycles(typical(node.inputs[0]->type.byteSize()), kernel.target.cpu) > 0;
}

// Such a kernel follows several rows, and stays on each too briefly for the processor's prefetcher. This
// fetches what a window further along the row is the first to read.
void prefetchWindow(Kernel& kernel, LoopBuilder& code, const Exprs& index, int lanes) {
  constexpr int64_t kBytesAhead = 1024;
  const Window window = Window::of(kernel.node);
  const int last = window.rank() - 1;
  Ints fresh;
  for (int axis = 0; axis <= last; ++axis)
    fresh.push_back(std::min(window.strides[axis], window.filter[axis]));
  const int64_t ahead =
      divideUp(kBytesAhead, typicalValue(kernel.node.inputs[0]->shape()[1]) * sizeof(float));
  code.loops("tap", toShape(fresh), [&](const Exprs& tap) {
    Exprs source;
    for (int axis = 0; axis <= last; ++axis)
      source.push_back(
          extract(window.source(axis, index[axis], window.filter[axis] - fresh[axis] + tap[axis]), 0));
    for (int first = 0; first < lanes; first += kFloatsPerLine) {
      const Exprs line = withDim(withDim(source, last, source[last] + ahead), 1, source[1] + first);
      prefetchMoving(code, kernel.ports.loadsBehind(0, line), source[last], Cache::L2);
    }
  });
}

}  // namespace

void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const Backend::MapBody& body) {
  int lanes = vectorize && domain.size() != 1 ? floatLanes(kernel.target) : 1;
  const Walk walk = chooseWalk(domain, lanes, body);
  if (lanes > 1 && kernel.node.op->pattern == Pattern::Anchor) lanes = widened(lanes, walk, body);
  const double work = vectorize ? flopsOf(kernel.node) : 8 * typical(kernel.node.output()->type.size());
  const int64_t grain =
      roundUp(std::max<int64_t>(1, kGrain / std::max(1.0, work / typical(domain.size()))), lanes).value();

  const bool prefetches = streamsWindows(kernel, domain);

  const Expr length = product(walk.inner);
  const Chunks runs = Chunks::evenly(length, grain, lanes);
  const Chunks rows = Chunks::evenly(product(walk.outer), std::max<int64_t>(1, grain / typical(length)));
  kernel.stage("map", rows.count() * runs.count(), 1, [&](LoopBuilder& code, Expr block, Expr) {
    const Exprs task = unflatten(block, {rows.count(), runs.count()});
    const Expr first = runs.begin(task[1]) / lanes;
    const Expr end = runs.count() == 1 ? length / lanes : first + runs.length(task[1]) / lanes;
    code.loop("row", rows.length(task[0]), [&](Expr local) {
      const Expr row = rows.begin(task[0]) + local;
      code.loop("vector", end - first, [&](Expr i) {
        const Exprs index = walk.indexAt(row, (first + i) * lanes + laneIndex(lanes));
        if (prefetches) prefetchWindow(kernel, code, index, lanes);
        body(code, index, true);
      });
      code.when(length % lanes > 0 && eq(task[1] + 1, runs.count()), [&] {
        body(code, walk.indexAt(row, length / lanes * lanes + laneIndex(lanes)),
             laneIndex(lanes) < length % lanes);
      });
    });
  });
}

}  // namespace kiln::cpu
