#include "lib/link/firmware_library.h"

#include <algorithm>

#include "lib/graph/tensor_type.h"
#include "lib/ir/loop_builder.h"
#include "lib/kernel/firmware.h"
#include "lib/object/object_file.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view kTemplate = R"(/* A model compiled by Kiln for {target}, with the hard-float ABI.
 * It needs {needs}. */
#ifndef KILN_MODEL_{p}_H_
#define KILN_MODEL_{p}_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {p}_arena_bytes = {arena}, {p}_arena_alignment = {alignment}, {p}_stack_bytes = {stack} }};

{ports}
/* Returns NULL, or a message that says what is wrong with the arguments. Tensors are dense and row-major, and
 * none may overlap an output or the arena. The arena holds nothing from one call to the next. */
const char* {p}_run(void* arena{parameters});

#ifdef __cplusplus
}}
#endif

#endif /* KILN_MODEL_{p}_H_ */
)";

// A float that C lacks goes by its bits.
std::string cTypeOf(DType dtype) {
  if (dtype == DType::F32 || dtype == DType::F64) return dtype == DType::F32 ? "float" : "double";
  return fmt::format("{}int{}_t", isSignedInt(dtype) ? "" : "u", 8 * bytesOf(dtype));
}

// A tensor that a pass made has no name of its own, and goes by the first kernel that touches it.
std::string nameOf(const Plan& plan, int storage) {
  if (!plan.storages[storage].name.empty()) return fmt::format("'{}'", plan.storages[storage].name);
  std::string name;
  walk(plan.steps, [&](const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    if (name.empty() && launch != nullptr &&
        std::ranges::count(launch->buffers, storage, &Address::storage) > 0)
      name = plan.kernels[launch->kernel].name;
  });
  return "a tensor of " + (name.empty() ? "a loop" : name);
}

std::string largestTensors(const Plan& plan, bool inFlash) {
  constexpr size_t kShown = 3;
  std::vector<std::pair<int64_t, int>> bySize;
  for (int i = 0; i < std::ssize(plan.storages); ++i) {
    if ((plan.storages[i].kind == Storage::Kind::Constant) == inFlash)
      bySize.emplace_back(-plan.storages[i].bytes.value(), i);
  }
  std::ranges::sort(bySize);
  bySize.resize(std::min(bySize.size(), kShown));
  return bySize.empty() ? "none" : join(bySize, ", ", [&](const auto& entry) {
    return fmt::format("{} ({})", nameOf(plan, entry.second), displayBytes(-entry.first));
  });
}

}  // namespace

FirmwareNeeds::FirmwareNeeds(const ModuleVariant& variant)
    : flash(ObjectFile(variant.code.at(0).bytes).loadedBytes()),
      arena(FirmwareArena(variant.plan).bytes),
      stack(variant.code.at(0).stackBytes) {
  for (const auto* list : {&variant.plan.inputs, &variant.plan.outputs}) {
    for (const Endpoint& port : *list) ports += variant.plan.storages[port.storage].bytes.value();
  }
}

std::string FirmwareNeeds::describe() const {
  return fmt::format("{} of flash and {} of RAM (arena {}, inputs and outputs {}, stack {})",
                     displayBytes(flash), displayBytes(ram()), displayBytes(arena), displayBytes(ports),
                     displayBytes(stack));
}

void checkBudgets(const ModuleVariant& variant, const ModuleOptions& options) {
  const FirmwareNeeds needs(variant);
  if (options.flashBudget > 0 && needs.flash > options.flashBudget) {
    fail(
        "the model needs {} bytes of flash, and --flash-budget is {}; quantize or shrink its largest "
        "weights: {}",
        needs.flash, options.flashBudget, largestTensors(variant.plan, true));
  }
  if (options.ramBudget > 0 && needs.ram() > options.ramBudget) {
    fail(
        "the model needs {} bytes of RAM, and --ram-budget is {}; quantize or shrink its largest tensors: {}",
        needs.ram(), options.ramBudget, largestTensors(variant.plan, false));
  }
}

std::string firmwareHeader(const ModuleVariant& variant, const std::string& prefix) {
  std::string ports;
  std::string parameters;
  for (const auto& [role, list] :
       {std::pair("input", &variant.plan.inputs), std::pair("output", &variant.plan.outputs)}) {
    for (size_t i = 0; i < list->size(); ++i) {
      const Endpoint& port = (*list)[i];
      ports += fmt::format(
          "/* {1} {2}: {3} {4}{5} */\ntypedef {6} {0}_{1}{2}_t;\nenum {{ {0}_{1}{2}_size = {7} }};\n", prefix,
          role, i, quote(port.name), nameOf(port.dtype), toString(port.shape), cTypeOf(port.dtype),
          product(port.shape).value());
      parameters += fmt::format(", {3}{0}_{1}{2}_t* {1}{2}", prefix, role, i,
                                list == &variant.plan.inputs ? "const " : "");
    }
  }
  const FirmwareNeeds needs(variant);
  return fmt::format(fmt::runtime(kTemplate), fmt::arg("target", variant.target.name),
                     fmt::arg("needs", needs.describe()), fmt::arg("p", prefix),
                     fmt::arg("arena", std::max<int64_t>(needs.arena, 1)),
                     fmt::arg("alignment", kFirmwareAlignment), fmt::arg("stack", needs.stack),
                     fmt::arg("ports", ports), fmt::arg("parameters", parameters));
}

}  // namespace kiln
