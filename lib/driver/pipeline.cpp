#include "lib/driver/pipeline.h"

#include <algorithm>

#include "lib/driver/windows.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

bool isDisabled(const std::string& name, const CompileOptions& options) {
  return std::ranges::count(options.disabledPasses, name) > 0;
}

std::vector<Pass> allPasses(const Backend& backend, const CompileOptions& options) {
  const SelectionOptions selection = selectionOf(options);
  const bool fuses = options.level >= 1 && !isDisabled("fuse", options);
  const std::optional<DType> half = halfType(backend.target);
  std::vector<Pass> passes = {
      // First, so that every other pass sees the whole ensemble, and the blending after each network's head.
      {"slide-windows", 0, [&](Graph& graph) { applyWindows(graph, options); }, options.windows.has_value()},
      // Before anything folds those weights into floats.
      {"raise-low-bit", 1, raiseLowBit},
      // Scales and zero points must be known, and quantized weights must still be bytes.
      {"fold-around-bytes", 1, foldAroundBytes},
      {"raise-quantized", 1, raiseQuantized},
      // Then the graph is brought to the forms that the later patterns look for.
      {"fold-constants", 1, foldConstants},
      {"fold-requantization", 1, foldRequantization},
      {"raise-slices", 1, raiseSlices},
      {"simplify", 1, simplify},
      {"eliminate-common-subexpressions", 1, eliminateCommonSubexpressions},
      {"raise-norms", 1, raiseNorms},
      {"split-norms", 1, [&](Graph& graph) { splitNorms(graph, backend); }},
      // After the split, so that a norm's statistics and its elementwise step both pass the upsampling.
      {"delay-upsampling", 1, delayUpsampling},
      {"raise-attention", 2,
       [&, selection](Graph& graph) {
         // The generic kernel of the fused op would compute the scores again for each output.
         if (std::ranges::count(selection.forced, "generic") == 0) raiseAttention(graph, backend);
       }},
      {"fold-scales", 1, foldScales},
      {"expand-transposed-convs", 2, [&](Graph& graph) { expandTransposedConvs(graph, backend); }},
      // A strategy asks whether a weight is constant, so the arithmetic on weights must be done by now.
      {"fold-constants", 1, foldConstants},
      // Before anything chooses arithmetic, and while a norm's divisor is still in sight of its statistics.
      {"mark-exact", 1, markExact},
      {"choose-conv-forms", 3, [&, selection](Graph& graph) { chooseConvForms(graph, backend, selection); }},
      // Before fusion and layouts, since the choice decides both.
      {"select-implementations", 2,
       [&, selection](Graph& graph) { selectImplementations(graph, backend, selection); }},
      // Only the rows that no schedule took.
      {"split-long-rows", 1, splitLongRows},
      // Once it is known which products have a hazard.
      {.name = "guard-products",
       .level = 2,
       .run = [&](Graph& graph) { guardProducts(graph, backend); },
       .sharesKernels = true},
      {"alter-op-layout", 0, [&](Graph& graph) { alterOpLayout(graph, backend); }},
      // Before the transforms would be folded.
      {"defer-weight-transforms", 0, [&](Graph& graph) { deferWeightTransforms(graph, backend); },
       options.plainWeights},
      // A shared weight is prepared once, and then its packing or Winograd transform disappears.
      {"eliminate-common-subexpressions", 1, eliminateCommonSubexpressions},
      // After the last merging, which would undo it. A GPU's convs repeat a prologue for each tile of
      // outputs, which in replays costs more than a pass over 16-bit data.
      {"delay-activations", 2, [&](Graph& graph) { delayActivations(graph, backend); },
       backend.traits.hasCaches || (backend.traits.hasCostlyLaunches && !half)},
      {"fold-constants", 1, foldConstants},
      // From here on a `copy` is there for its layout, and nothing may merge or fold it away.
      {"bound-view-chains", 0, boundViewChains},
      // Before layouts, since such an output is written in the order in which the caller holds it.
      {"continue-caches", 1, continueCaches, backend.traits.takesStridedEndpoints},
      {"propagate-layouts", 0, [&](Graph& graph) { propagateLayouts(graph, backend); }},
      {"place-concats", 1, placeConcats},
      {fuses ? "fuse" : "group", 0, [&, fuses](Graph& graph) { fuse(graph, backend, fuses); }},
      {"gather-moments", 2, [&](Graph& graph) { gatherMoments(graph, backend); }},
  };
  std::ranges::move(backend.passes(), std::back_inserter(passes));
  // Last, when it is settled which tensors are stored at all.
  passes.push_back({"narrow-storage", 2,
                    [half, selection](Graph& graph) { narrowStorage(graph, *half, selection.keptInFp32); },
                    half && backend.traits.storesHalves});
  return passes;
}

}  // namespace

SelectionOptions selectionOf(const CompileOptions& options) {
  SelectionOptions selection = options.selection;
  if (options.level < 3) selection.maxWeightGrowth = 1;  // Which rules out Winograd.
  return selection;
}

std::vector<Pass> pipeline(const Backend& backend, const CompileOptions& options) {
  std::vector<Pass> passes = allPasses(backend, options);
  std::vector<std::string> optional = {"fuse"};
  for (const Pass& pass : passes) {
    if (pass.level > 0 && std::ranges::count(optional, pass.name) == 0) optional.push_back(pass.name);
  }
  for (const std::string& name : options.disabledPasses) {
    if (std::ranges::count(optional, name) > 0) continue;
    fail("cannot disable pass '{}' (those that can be disabled are {}){}", name, join(optional, ", "),
         suggestion(name, optional));
  }
  std::erase_if(passes, [&](const Pass& pass) {
    return !pass.applies || pass.level > options.level || isDisabled(pass.name, options);
  });
  return passes;
}

}  // namespace kiln
