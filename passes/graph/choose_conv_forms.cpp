// Each of a conv's other forms is built, priced by the backend's own estimates, and kept if it is faster.
#include <algorithm>
#include <cmath>
#include <span>
#include <unordered_set>

#include "lib/graph/rewrite.h"
#include "passes/graph/conv_forms.h"
#include "passes/graph/outlier_flow.h"
#include "passes/graph/selection.h"
#include "passes/graph/upsampled_convs.h"

namespace kiln {
namespace {

// The share of the time that a new form may take, since it may have more weights and estimates are rough;
// and where they are not, the share once each side has paid for reading its weights again.
constexpr double kClearGain = 0.85, kCloseGain = 0.97;

using Nodes = std::span<const std::unique_ptr<Node>>;

class Price {
 public:
  Price(const Backend& backend, const SelectionOptions& options) : backend_(backend), options_(options) {}

  bool beats(const Price& other, const CandidateForm& form) const {
    return seconds_ < kClearGain * other.seconds_ ||
           (form.isPricedClosely && withWeights() < kCloseGain * other.withWeights());
  }

  // Views cost nothing, and neither does the arithmetic on weights or a copy that ends an epilogue.
  Price& ofForm(Nodes nodes) {
    for (const auto& node : nodes) {
      // What gathers read has been stored for them alone.
      if (node->is("gather")) addCopy(node->inputs[0], 1.0 / node->inputs[0]->uses);
      // What would have been one conv's epilogue then reads their parts again.
      if (node->is("concat") && node->inputs[0]->producedBy("conv") != nullptr) addCopy(node->output(), 0.5);
      if (!node->is("conv")) continue;
      addConv(*node);
      if (node->inputs[0]->producedBy("copy") != nullptr) addCopy(node->inputs[0], 1);
    }
    return *this;
  }

  // With what it takes to upsample its input, if the `form` does without that.
  Price& ofConv(const Node& conv, Nodes form) {
    addConv(conv);
    Value* input = conv.inputs[0];
    const auto readsIt = [&](const auto& node) { return std::ranges::count(node->inputs, input) > 0; };
    if (input->uses > 1 || std::ranges::any_of(form, readsIt)) return *this;
    const std::optional<Upsampling> upsampling = Upsampling::behind(input);
    if (upsampling && upsampling->mixing != nullptr) {
      addConv(*upsampling->mixing);
    } else if (upsampling && upsampling->result != input) {
      addCopy(upsampling->result, 0.5);  // Into the concat.
    }
    return *this;
  }

 private:
  void addConv(const Node& conv) {
    // Only a constant weight can be rounded to 16 bits, but a form's is not worth computing until it wins.
    Graph scratch;
    Value* weight = conv.inputs[1];
    if (weight->constant() == nullptr) {
      Tensor ones(DType::F32, toInts(weight->shape()));
      std::ranges::fill(ones.as<float>(), 1);
      weight = GraphBuilder(scratch).constant(std::move(ones)).value();
    }
    std::vector<Choice::Option> considered;
    const std::vector<Candidate> candidates =
        candidatesFor(*clone(conv, {conv.inputs[0], weight}), backend_, options_, considered);
    const auto fastest = std::ranges::min_element(candidates, {}, &Candidate::seconds);
    seconds_ += fastest == candidates.end() ? INFINITY : fastest->seconds;
    weightBytes_ += fastest == candidates.end() ? 0 : fastest->weightBytes;
  }
  void addCopy(const Value* tensor, double share) {
    seconds_ += share * backend_.copySeconds(typical(tensor->type.byteSize()));
  }
  double withWeights() const { return seconds_ + backend_.copySeconds(weightBytes_) / 2; }

  const Backend& backend_;
  const SelectionOptions& options_;
  double seconds_ = 0, weightBytes_ = 0;
};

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
    for (const CandidateForm& form : convFormsFor(backend.traits)) {
      const size_t first = g.graph().nodes.size();
      const Val value = form.rewrite(g, node);
      const auto added = std::span(g.graph().nodes).subspan(first);
      // Selection will allow the new conv's weights the whole of --max-weight-growth.
      const auto breaksLimit = [&](const auto& each) {
        return std::isfinite(options.maxWeightGrowth) && each->is("conv") &&
               typical(each->inputs[1]->type.size() * node.output()->shape()[1]) >
                   typical(node.inputs[1]->type.size() *
                           min(each->output()->shape()[1], node.output()->shape()[1]));
      };
      if (!value.defined() || std::ranges::any_of(added, breaksLimit)) continue;
      if (Price(backend, options).ofForm(added).beats(Price(backend, options).ofConv(node, added), form)) {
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
