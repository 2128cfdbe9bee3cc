// Each of a conv's other forms is built, priced by the backend's own estimates, and kept if it is faster.
#include <algorithm>
#include <cmath>
#include <span>
#include <unordered_set>

#include "lib/graph/rewrite.h"
#include "passes/graph/conv_forms.h"
#include "passes/graph/outlier_flow.h"
#include "passes/graph/selection.h"

namespace kiln {
namespace {

// A new form must take at most this share of the time, since it may have more weights and estimates are
// rough.
constexpr double kClearGain = 0.85;

double fastestSeconds(const Node& node, const Backend& backend, const SelectionOptions& options) {
  std::vector<Choice::Option> considered;
  double seconds = INFINITY;
  for (const Candidate& candidate : candidatesFor(node, backend, options, considered))
    seconds = std::min(seconds, candidate.seconds);
  return seconds;
}

// Views cost nothing, and neither does the arithmetic on weights or a copy that ends an epilogue.
double secondsOf(std::span<const std::unique_ptr<Node>> nodes, const Backend& backend,
                 const SelectionOptions& options) {
  double seconds = 0;
  for (const auto& node : nodes) {
    // What gathers read has been stored for them alone.
    if (node->is("gather"))
      seconds += backend.copySeconds(typical(node->inputs[0]->type.byteSize())) / node->inputs[0]->uses;
    // What would have been one conv's epilogue then reads their parts again.
    if (node->is("concat") && node->inputs[0]->producedBy("conv") != nullptr)
      seconds += backend.copySeconds(typical(node->output()->type.byteSize())) / 2;
    if (!node->is("conv")) continue;
    seconds += fastestSeconds(*node, backend, options);
    if (node->inputs[0]->producedBy("copy") != nullptr)
      seconds += backend.copySeconds(typical(node->inputs[0]->type.byteSize()));
  }
  return seconds;
}

// With the copy that puts an upsampled tensor into a concat.
double secondsAsItIs(const Node& conv, const Backend& backend, const SelectionOptions& options) {
  double seconds = fastestSeconds(conv, backend, options);
  const Node* join = conv.inputs[0]->producedBy("concat");
  for (const Value* part : join != nullptr && join->output()->uses == 1 ? join->inputs : Values{}) {
    if (part->producedBy("repeat") != nullptr)
      seconds += backend.copySeconds(typical(part->type.byteSize())) / 2;
  }
  return seconds;
}

// A flag or a record is about the conv as the model has it.
bool isDecided(const Node& conv, const Backend& backend, const SelectionOptions& options) {
  std::vector<Choice::Option> considered;
  const auto applies = [&](const std::string& name) {
    ForcedImplementation flag(name);
    return flag.isGeneric() ||
           flag.applyTo(conv, candidatesFor(conv, backend, options, considered), backend.target);
  };
  return std::ranges::any_of(options.forced, applies) || (options.isRecorded && options.isRecorded(conv));
}

}  // namespace

void chooseConvForms(Graph& graph, const Backend& backend, const SelectionOptions& options) {
  std::unordered_set<const Node*> made;
  rewrite(graph, [&](GraphBuilder& g, Node& node) -> Vals {
    if (!node.is("conv") || node.inputs[1]->constant() == nullptr || node.output()->dtype() != DType::F32 ||
        node.output()->type.size() == 0 || !node.choice.impl.empty() || node.marks.isExact ||
        hasWindowsInPadding(node) || isDecided(node, backend, options))
      return {};
    for (const ConvRewrite form : convFormsFor(backend.traits)) {
      const size_t first = g.graph().nodes.size();
      const Val value = form(g, node);
      const auto added = std::span(g.graph().nodes).subspan(first);
      // Selection will allow the new conv's weights the whole of --max-weight-growth.
      const auto breaksLimit = [&](const auto& each) {
        return std::isfinite(options.maxWeightGrowth) && each->is("conv") &&
               typical(each->inputs[1]->type.size() * node.output()->shape()[1]) >
                   typical(node.inputs[1]->type.size() *
                           min(each->output()->shape()[1], node.output()->shape()[1]));
      };
      if (value.defined() && std::ranges::none_of(added, breaksLimit) &&
          secondsOf(added, backend, options) < kClearGain * secondsAsItIs(node, backend, options)) {
        for (const auto& each : added) made.insert(each.get());
        return {value};
      }
    }
    return {};
  });
  // Selection asks whether the new weights are constant.
  foldConstantsExcept(graph, [&](const Node& node) { return !made.contains(&node); });
}

}  // namespace kiln
