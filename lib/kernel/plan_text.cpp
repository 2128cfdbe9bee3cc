// The plan as text.
#include "lib/kernel/plan.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

std::string spell(Expr e) {
  return kiln::toString(e, [](Expr symbol) {
    if (symbol->definition.defined()) return quote(toString(symbol));
    return toIdentifier(symbol->name) == symbol->name ? symbol->name : quote(symbol->name);
  });
}

std::string spell(const Exprs& list) {
  return "[" + join(list, ", ", [](Expr e) { return spell(e); }) + "]";
}

std::string toString(const Address& address) {
  return fmt::format("@{}{}", address.storage, address.offset == 0 ? "" : " + " + spell(address.offset));
}

std::string placeOf(const Storage& storage) {
  if (storage.arenaOffset) return fmt::format("arena + {}", *storage.arenaOffset);
  if (storage.image)
    return fmt::format("{}x{} of image {}", storage.image->width, storage.image->height, storage.imageSlot);
  if (storage.slot) return fmt::format("slot {}", *storage.slot);
  constexpr std::array kKinds = {"input", "output", "constant", "temporary", "prepared", "faults"};
  return kKinds[static_cast<size_t>(storage.kind)];
}

struct StepPrinter {
  const Plan& plan;
  std::string indent;

  std::string lines(const Steps& steps) const {
    const StepPrinter inner{plan, indent + "  "};
    return join(steps, "", [&](const Step& step) {
      return "\n" + inner.indent + std::visit(inner, static_cast<const Step::variant&>(step));
    });
  }

  std::string operator()(const step::Guard& s) const {
    return fmt::format("guard {} else {}", spell(s.condition), quote(s.message));
  }
  std::string operator()(const step::Reserve& s) const {
    return fmt::format("reserve @{}{}", s.storage, s.keep ? " keep" : "");
  }
  std::string operator()(const step::Launch& s) const {
    return fmt::format("launch {}({}; {}) blocks={} shared={}", plan.functions[s.function].name,
                       join(s.buffers, ", ", [](const Address& address) { return toString(address); }),
                       spell(s.scalars), spell(s.blocks), spell(s.sharedBytes));
  }
  std::string operator()(const step::Copy& s) const {
    return fmt::format("copy {} bytes from {} to {}", spell(s.bytes), toString(s.from), toString(s.to));
  }
  std::string operator()(const step::Read& s) const {
    return fmt::format("{} = read {}", spell(s.symbol), toString(s.from));
  }
  std::string operator()(const step::Draw& s) const { return spell(s.symbol) + " = draw"; }
  std::string operator()(const step::Assign& s) const { return spell(s.symbols) + " = " + spell(s.values); }
  std::string operator()(const step::If& s) const {
    return fmt::format("if {}:{}\n{}else:{}", spell(s.condition), lines(s.then), indent, lines(s.otherwise));
  }
  std::string operator()(const step::While& s) const {
    return fmt::format("while {}{}:{}", spell(s.condition), s.trips ? " watched" : "", lines(s.body));
  }
};

}  // namespace

std::string toString(const Plan& plan) {
  std::string text =
      fmt::format("storage (an arena of {} bytes, and {} slots):\n", plan.arenaBytes, plan.slotCount);
  for (size_t i = 0; i < plan.storages.size(); ++i) {
    const Storage& storage = plan.storages[i];
    text += fmt::format("  @{} {}: {} bytes, {}\n", i, quote(storage.name), spell(storage.bytes),
                        placeOf(storage));
  }
  if (!plan.setup.empty()) text += "setup:" + StepPrinter{plan, ""}.lines(plan.setup) + "\n";
  return text + "steps:" + StepPrinter{plan, ""}.lines(plan.steps) + "\n";
}

}  // namespace kiln
