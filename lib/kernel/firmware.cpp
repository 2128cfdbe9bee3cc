#include "lib/kernel/firmware.h"

#include <algorithm>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 28;

void requireFixedShape(const Endpoint& input) {
  const auto symbol = std::ranges::find_if_not(input.shape, &Expr::isConst);
  if (symbol == input.shape.end()) return;
  fail(
      "input '{}' has the symbolic size '{}', and firmware needs fixed shapes; add, for example, "
      "--input-shape {}={}",
      input.name, (*symbol)->name, input.name,
      join(input.shape, "x", [](Expr dim) { return std::to_string(typicalValue(dim)); }));
}

}  // namespace

FirmwareArena::FirmwareArena(const Plan& plan)
    : faults(plan.arenaBytes),
      scratch(faults + roundUp(plan.faults.size() * sizeof(int32_t), kFirmwareAlignment).value()),
      bytes(scratch) {
  walk(plan.steps, [&](const Step& step) {
    if (const auto* launch = std::get_if<step::Launch>(&step))
      bytes = std::max(bytes, scratch + launch->sharedBytes->range.max);
  });
}

void requireFixedMemory(const Plan& plan) {
  std::ranges::for_each(plan.inputs, requireFixedShape);
  for (const Storage& storage : plan.storages) {
    if (!storage.bytes.isConst()) {
      fail(
          "the size of '{}' depends on data, and firmware has no heap; fix the inputs that decide it with "
          "--const",
          storage.name);
    }
    if (storage.bytes.value() > kMostBytes)
      fail("'{}' takes {}, too much for a microcontroller", storage.name,
           displayBytes(storage.bytes.value()));
  }
}

}  // namespace kiln
