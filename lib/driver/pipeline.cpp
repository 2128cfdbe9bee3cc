#include "lib/driver/pipeline.h"

#include <algorithm>

#include "lib/driver/windows.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/plan/passes.h"

namespace kiln {
namespace {

bool isDisabled(const std::string& name, const CompileOptions& options) {
  return std::ranges::count(options.disabledPasses, name) > 0;
}

// On a GPU with textures, the images hold the halves. A microcontroller would convert them one at a time.
std::optional<DType> halfStorageOf(const Target& target) {
  if (target.cpu.isBareMetal() || target.gpu.prefersTextures()) return std::nullopt;
  if (target.precision == Precision::Fp16) return DType::F16;
  return target.precision == Precision::Bf16 ? std::optional(DType::BF16) : std::nullopt;
}

// Without F16C, each conversion of a half is a dozen instructions.
bool convertsQuickly(const Target& target, DType half) {
  return target.device != Device::Cpu || half != DType::F16 || !target.cpu.isX86() || target.cpu.has("f16c");
}

std::vector<Pass> allPasses(const Backend& backend, const CompileOptions& options) {
  const SelectionOptions selection = selectionOf(options);
  const bool fuses = options.level >= 1 && !isDisabled("fuse", options);
  std::vector<Pass> passes = {
      // Before anything folds those weights into floats.
      {"raise-low-bit", 1, raiseLowBit},
      // Scales and zero points must be known, and quantized weights must still be bytes.
      {"fold-around-bytes", 1, foldAroundBytes},
      {"raise-quantized", 1, raiseQuantized},
      // Then the graph is brought to the forms that the later patterns look for.
      {"fold-constants", 1, foldConstants},
      {"fold-requantization", 1, foldRequantization},
      {"simplify", 1, simplify},
      {"eliminate-common-subexpressions", 1, eliminateCommonSubexpressions},
      {"raise-norms", 1, raiseNorms},
      {"split-norms", 1, [&](Graph& graph) { splitNorms(graph, backend.target); }},
      // After the split, so that a norm's statistics and its elementwise step both pass the upsampling.
      {"delay-upsampling", 1, delayUpsampling},
      {"raise-attention", 2,
       [&, selection](Graph& graph) {
         // The generic kernel of the fused op would compute the scores again for each output.
         if (std::ranges::count(selection.forced, "generic") == 0) raiseAttention(graph, backend);
       }},
      {"fold-scales", 1, foldScales},
      {"expand-transposed-convs", 2, expandTransposedConvs},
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
      {"guard-products", 2, [&](Graph& graph) { guardProducts(graph, backend); }},
      {"alter-op-layout", 0, [&](Graph& graph) { alterOpLayout(graph, backend); }},
      // A shared weight is prepared once, and then its packing or Winograd transform disappears.
      {"eliminate-common-subexpressions", 1, eliminateCommonSubexpressions},
      {"fold-constants", 1, foldConstants},
      // From here on a `copy` is there for its layout, and nothing may merge or fold it away.
      {"bound-view-chains", 0, boundViewChains},
      {"propagate-layouts", 0, [&](Graph& graph) { propagateLayouts(graph, backend); }},
      {"place-concats", 1, placeConcats},
      {fuses ? "fuse" : "group", 0, [&, fuses](Graph& graph) { fuse(graph, backend, fuses); }},
      {"gather-moments", 2, [&](Graph& graph) { gatherMoments(graph, backend); }},
  };
  // First, so that every other pass sees the whole ensemble, and the blending after each network's head.
  if (options.windows)
    passes.insert(passes.begin(), {"slide-windows", 0, [&](Graph& graph) { applyWindows(graph, options); }});
  // Before the transforms would be folded.
  if (options.plainWeights) {
    passes.insert(
        std::ranges::find(passes, "alter-op-layout", &Pass::name) + 1,
        {"defer-weight-transforms", 0, [&](Graph& graph) { deferWeightTransforms(graph, backend); }});
  }
  // Before layouts, since such an output is written in the order in which the caller holds it. Firmware takes
  // bare pointers, and a texture cannot be a part of a buffer.
  if (!backend.target.cpu.isBareMetal() && !backend.target.gpu.prefersTextures())
    passes.insert(std::ranges::find(passes, "propagate-layouts", &Pass::name),
                  {"continue-caches", 1, continueCaches});
  // After fusion, which decides what is stored at all.
  if (backend.target.gpu.prefersTextures()) passes.push_back({"pad-channels", 1, padChannels});
  if (backend.target.device != Device::Cpu && !backend.target.gpu.prefersTextures())
    passes.push_back({"extend-moments", 2, extendMoments});
  if (const std::optional<DType> half = halfStorageOf(backend.target)) {
    passes.push_back({"narrow-storage", 2, [&, half, selection](Graph& graph) {
                        if (convertsQuickly(backend.target, *half))
                          narrowStorage(graph, *half, selection.keptInFp32);
                      }});
  }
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
  std::erase_if(
      passes, [&](const Pass& pass) { return pass.level > options.level || isDisabled(pass.name, options); });
  return passes;
}

}  // namespace kiln
