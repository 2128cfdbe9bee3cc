// What the host runs: guards, symbols read from tensors, branches and loops. Also the fused group.
#include <algorithm>

#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

Types inferNothing(const Node&) { return {}; }

Types inferFused(const Node& node) {
  Types types;
  for (const Value* result : node.regions[0].results) types.push_back(result->type);
  return types;
}

// The "shapes" attribute lists the dims of all outputs, one output after another.
Types inferControl(const Node& node) {
  const size_t unstacked = node.is("loop") ? node.integer("carried") : node.regions[0].results.size();
  auto dims = node.get<Exprs>("shapes").begin();
  Types types;
  for (const Value* result : node.regions[0].results) {
    const int rank = result->rank() + (types.size() < unstacked ? 0 : 1);
    types.push_back({result->dtype(), {dims, dims + rank}});
    dims += rank;
  }
  return types;
}

Expr symbolLike(const std::string& name, Expr dim) {
  return makeSymbol(name, {0, int64_t{1} << 40}, typicalValue(dim));
}

// The symbols that get their values inside `graph`, and so mean nothing outside it.
void collectDefinedSymbols(const Graph& graph, Exprs& symbols) {
  for (const auto& node : graph.nodes) {
    if (node->is("read_dim") || node->is("draw")) symbols.push_back(node->get<Expr>("symbol"));
    if (node->op->pattern != Pattern::Control) continue;
    const auto& own = node->get<Exprs>("defines");
    symbols.insert(symbols.end(), own.begin(), own.end());
  }
}

void requireAlike(const Value* a, const Value* b, std::string_view what) {
  if (a->dtype() != b->dtype() || a->rank() != b->rank()) {
    fail("{} must agree in type and rank, but are {} and {}", what, toString(a->type), toString(b->type));
  }
}

// The first `own` operands are the node's, and the rest are each region's parameters.
void checkRegions(const Node& node, size_t own) {
  for (const Graph& region : node.regions) {
    requireOf(node, own + region.params.size() == node.inputs.size(),
              "an operand for each parameter of a region");
    requireOf(node, region.results.size() == node.regions[0].results.size(),
              "regions with equally many results");
  }
}

void checkShapes(const Node& node, int64_t stacked) {
  int64_t dims = stacked;
  for (const Value* result : node.regions[0].results) dims += result->rank();
  requireOf(node, lengthOf<Exprs>(node, "shapes") == dims, "a size for each axis of each result");
}

void checkIf(const Node& node) {
  checkRegions(node, 1);
  checkShapes(node, 0);
}

void checkLoop(const Node& node) {
  checkRegions(node, 0);
  const int64_t carried = node.integer("carried"), results = std::ssize(node.regions[0].results);
  requireOf(node, carried >= 0 && carried <= std::min(results, std::ssize(node.inputs)),
            "a result for each carried value");
  checkShapes(node, results - carried);
}

void checkFused(const Node& node) {
  checkRegions(node, 0);
  requireOf(node, !node.regions[0].nodes.empty() && !node.regions[0].results.empty(), "a node and a result");
}

double fusedFlops(const Node& node) {
  double total = 0;
  for (const auto& member : node.regions[0].nodes) total += flopsOf(*member);
  return total;
}

}  // namespace

OpDefs controlOps() {
  return {
      {.name = "guard", .pattern = Pattern::Effect, .operands = 0, .infer = inferNothing},
      {.name = "read_dim", .pattern = Pattern::Effect, .operands = 1, .infer = inferNothing},
      {.name = "draw", .pattern = Pattern::Effect, .operands = 0, .infer = inferNothing},
      {.name = "if",
       .pattern = Pattern::Control,
       .operands = Arity::atLeast(1),
       .infer = inferControl,
       .rules = checkIf,
       .regions = 2},
      {.name = "loop",
       .pattern = Pattern::Control,
       .operands = Arity::atLeast(0),
       .infer = inferControl,
       .rules = checkLoop,
       .regions = 1},
      {.name = "fused",
       .pattern = Pattern::Fused,
       .operands = Arity::atLeast(0),
       .infer = inferFused,
       .rules = checkFused,
       .flops = fusedFlops,
       .regions = 1},
  };
}

namespace ops {

Expr readDim(Val x, std::string name, Range range, int64_t typical) {
  const Expr symbol = makeSymbol(std::move(name), range, typical);
  x.builder().addNode("read_dim", {cast(reshape(x, {}), DType::I64)}, {{"symbol", symbol}});
  return symbol;
}

Val draw(GraphBuilder& g) {
  const Expr symbol = makeSymbol("drawn", {0, (int64_t{1} << kDrawnBits) - 1}, 0);
  g.addNode("draw", {}, {{"symbol", symbol}});
  return g.dim(symbol);
}

Vals ifElse(Val condition, const Vals& captures, Graph then, Graph otherwise) {
  if (condition.dtype() != DType::Bool) fail("a condition must be bool, not {}", nameOf(condition.dtype()));
  if (then.results.size() != otherwise.results.size()) {
    fail("one branch has {} outputs and the other {}", then.results.size(), otherwise.results.size());
  }
  Exprs shapes;
  Exprs defines;
  for (size_t i = 0; i < then.results.size(); ++i) {
    requireAlike(then.results[i], otherwise.results[i], "the outputs of both branches");
    for (int axis = 0; axis < then.results[i]->rank(); ++axis) {
      const Expr dim = then.results[i]->shape()[axis];
      const bool agree = dim == otherwise.results[i]->shape()[axis];
      shapes.push_back(agree ? dim : defines.emplace_back(symbolLike("branch_size", dim)));
    }
  }
  Vals inputs = captures;
  inputs.insert(inputs.begin(), reshape(condition, {}));
  std::vector<Graph> regions;
  regions.push_back(std::move(then));
  regions.push_back(std::move(otherwise));
  GraphBuilder& g = condition.builder();
  return g.outputsOf(g.addNode("if", inputs, {{"shapes", shapes}, {"defines", defines}}, std::move(regions)));
}

Vals loop(GraphBuilder& g, Expr iteration, Expr limit, bool conditional, const Vals& carried,
          const Vals& captures, Graph body) {
  Exprs shapes;
  Exprs defines = {iteration};
  for (size_t i = 0; i < carried.size(); ++i) {
    const Value* param = body.params[i].get();
    requireAlike(carried[i].value(), param, "a loop's initial and carried values");
    requireAlike(param, body.results[i], "a loop's carried values before and after a trip");
    for (int axis = 0; axis < param->rank(); ++axis) {
      const Expr dim = shapes.emplace_back(param->shape()[axis]);
      const Expr next = body.results[i]->shape()[axis];
      if (dim != carried[i].dim(axis)) {
        defines.push_back(dim);
      } else {
        GraphBuilder(body).require(kiln::eq(dim, next),
                                   "a value carried by a loop changed size from {} to {}", {dim, next});
      }
    }
  }
  Exprs inner = defines;
  collectDefinedSymbols(body, inner);
  for (size_t i = carried.size(); i < body.results.size(); ++i) {
    shapes.push_back(conditional ? iteration : kiln::max(limit, 0));
    for (const Expr dim : body.results[i]->shape()) {
      const bool varies = std::ranges::any_of(inner, [&](Expr symbol) { return dependsOn(dim, symbol); });
      shapes.push_back(varies ? defines.emplace_back(symbolLike("stacked_size", dim)) : dim);
    }
  }
  Vals inputs = carried;
  inputs.insert(inputs.end(), captures.begin(), captures.end());
  std::vector<Graph> regions;
  regions.push_back(std::move(body));
  Attrs attrs = {{"iteration", iteration},
                 {"limit", limit},
                 {"carried", std::ssize(carried)},
                 {"conditional", int64_t{conditional}},
                 {"shapes", shapes},
                 {"defines", defines}};
  return g.outputsOf(g.addNode("loop", inputs, std::move(attrs), std::move(regions)));
}

}  // namespace ops
}  // namespace kiln
