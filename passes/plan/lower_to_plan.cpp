// Walks the graph in order, and lists the steps of the host.
#include <algorithm>
#include <utility>

#include "lib/support/error.h"
#include "passes/plan/plan_builder.h"

namespace kiln {
namespace {

using Kind = Storage::Kind;

step::Guard guardAt(const Node& node, Expr condition, const std::string& message, Exprs values) {
  std::string where = node.origins.empty() ? "" : fmt::format("node '{}': ", node.origins[0]);
  std::ranges::replace(where, '{', '(');  // In a node's name, "{}" must not stand for a value.
  std::ranges::replace(where, '}', ')');
  return {condition, where + message, std::move(values)};
}

void lowerReadDim(PlanBuilder& builder, const Node& node) {
  // Read into an unbounded symbol first: the simplifier would take the real one's range for granted.
  const Expr symbol = node.get<Expr>("symbol");
  const Expr value = makeVar(symbol->name, DType::Index);
  const auto [least, most] = symbol->range;
  builder.emit(step::Read{value, builder.addressOf(node.inputs[0]), DType::I64});
  const Expr inRange =
      (least <= -Range::kUnbounded || value >= least) && (most >= Range::kUnbounded || value <= most);
  builder.emit(guardAt(node, inRange, "a size is {}, outside {} to {}", {value, least, most}));
  builder.emit(step::Assign{{symbol}, {value}});
}

// For a result that continue-caches has marked. The input is copied by the first part of a concat, or by the
// first stage of a scatter.
std::optional<Continuation> continuationOf(const Value* result, const Graph& graph, PlanBuilder& builder) {
  const Node* group = result->producer;
  if (group == nullptr) return std::nullopt;
  const Node& marked = group->is("fused") ? anchorOf(*group) : *group;
  if (!marked.marks.spare.defined() || (marked.is("concat") && &marked != group)) return std::nullopt;
  if (marked.is("concat")) group = marked.inputs[0]->producer;
  KILN_CHECK(group != nullptr && group->is("fused") && !group->inputs.empty());
  if (group->inputs[0]->producer != nullptr) return std::nullopt;
  return Continuation{static_cast<int>(positionIn(graph.params, group->inputs[0])),
                      marked.is("concat") ? static_cast<int>(marked.integer("axis")) : -1, marked.marks.spare,
                      builder.keptInputs[group] = makeSymbol("is_kept", {0, 1}, 0)};
}

}  // namespace

Steps PlanBuilder::collect(const std::function<void()>& body) {
  Steps outer = std::exchange(plan.steps, {});
  body();
  return std::exchange(plan.steps, std::move(outer));
}

void PlanBuilder::lower(const Graph& graph) {
  placeParts(graph);
  placeUpdates(graph);
  for (const auto& node : graph.nodes) {
    if (node->is("fused") && runsAtLoad(*node)) {
      std::ranges::move(collect([&] { lowerGroup(*node); }), std::back_inserter(plan.setup));
      madeAtLoad_.insert(node->output());
    } else if (node->is("fused")) {
      lowerGroup(*node);
    } else if (node->is("guard")) {
      emit(guardAt(*node, node->get<Expr>("condition"), node->get<std::string>("message"),
                   node->get<Exprs>("values")));
    } else if (node->is("read_dim")) {
      lowerReadDim(*this, *node);
    } else if (node->is("draw")) {
      emit(step::Draw{node->get<Expr>("symbol")});
    } else if (node->is("if")) {
      lowerIf(*this, *node);
    } else if (node->is("loop")) {
      lowerLoop(*this, *node);
    } else if (!node->is("constant") && !node->marks.isInPlace) {
      bug("{} is in no fused group", node->op->name);
    }
  }
}

bool PlanBuilder::runsAtLoad(const Node& group) const {
  const auto isMade = [&](const Value* input) { return madeAtLoad_.contains(input); };
  const auto isKnown = [&](const Value* input) { return input->constant() != nullptr || isMade(input); };
  const auto isMarked = [](const auto& member) { return member->marks.runsAtLoad; };
  return std::ranges::all_of(group.inputs, isKnown) &&
         (std::ranges::any_of(group.inputs, isMade) ||
          std::ranges::any_of(group.regions[0].nodes, isMarked)) &&
         !anchorOf(group).is("winograd_conv");
}

Plan lowerToPlan(const Model& model, const Backend& backend, std::vector<KernelSite>* sites) {
  PlanBuilder builder(backend);
  const auto port = [&](Kind kind, const std::string& name, const Value* value) {
    const int storage = builder.addStorage(kind, name, value->type.byteSize());
    builder.setAddress(value, {storage});
    return Endpoint{name, value->dtype(), value->shape(), storage};
  };
  for (const auto& input : model.graph.params)
    builder.plan.inputs.push_back(port(Kind::Input, input->name, input.get()));
  for (size_t i = 0; i < model.outputNames.size(); ++i) {
    builder.plan.outputs.push_back(port(Kind::Output, model.outputNames[i], model.graph.results[i]));
    builder.plan.outputs.back().continues = continuationOf(model.graph.results[i], model.graph, builder);
  }
  builder.lower(model.graph);
  if (sites != nullptr) *sites = std::move(builder.sites);
  return std::move(builder.plan);
}

}  // namespace kiln
