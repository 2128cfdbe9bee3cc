#include <unordered_set>

#include "lib/kernel/plan.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

/// What is certain to have happened at some point of a run.
struct Progress {
  const Plan& plan;
  std::unordered_set<Expr> set;
  std::unordered_set<int> reserved;

  void use(Expr e) {
    for (const Expr symbol : variablesOf(e)) {
      if (set.contains(symbol)) continue;
      if (!symbol->definition.defined()) bug("the plan uses '{}' before setting it", symbol->name);
      use(symbol->definition);
      set.insert(symbol);
    }
  }

  void use(const Address& address) {
    use(address.offset);
    const Storage& storage = plan.storages.at(address.storage);
    const bool grows = storage.kind == Storage::Kind::Output ||
                       (storage.kind == Storage::Kind::Temporary && !storage.bytes.isConst());
    if (grows && !reserved.contains(address.storage))
      bug("the plan uses '{}' before reserving it", storage.name);
  }

  void run(const Steps& steps) {
    for (const Step& step : steps) std::visit(*this, static_cast<const Step::variant&>(step));
  }

  void operator()(const step::Guard& s) {
    use(s.condition);
    for (const Expr value : s.values) use(value);
  }
  void operator()(const step::Reserve& s) {
    use(plan.storages.at(s.storage).bytes);
    reserved.insert(s.storage);
  }
  void operator()(const step::Launch& s) {
    const Function& kernel = plan.functions.at(s.function);
    KILN_CHECK(kernel.buffers.size() == s.buffers.size() && kernel.scalars.size() == s.scalars.size());
    for (const Address& address : s.buffers) use(address);
    for (const Expr scalar : s.scalars) use(scalar);
    use(s.blocks);
    use(s.sharedBytes);
  }
  void operator()(const step::Copy& s) {
    use(s.to);
    use(s.from);
    use(s.bytes);
  }
  void operator()(const step::Read& s) {
    use(s.from);
    set.insert(s.symbol);
  }
  void operator()(const step::Draw& s) { set.insert(s.symbol); }
  void operator()(const step::Assign& s) {
    for (const Expr value : s.values) use(value);
    set.insert(s.symbols.begin(), s.symbols.end());
  }
  void operator()(const step::If& s) {
    use(s.condition);
    Progress other = *this;
    run(s.then);
    other.run(s.otherwise);
    std::erase_if(set, [&](Expr symbol) { return !other.set.contains(symbol); });
    std::erase_if(reserved, [&](int storage) { return !other.reserved.contains(storage); });
  }
  void operator()(const step::While& s) {
    use(s.condition);
    Progress(*this).run(s.body);
  }
};

}  // namespace

void verify(const Plan& plan) {
  Progress progress{plan, {threadCount()}};
  progress.run(plan.setup);
  for (const Endpoint& input : plan.inputs) progress.set.insert(input.shape.begin(), input.shape.end());
  for (const Endpoint& output : plan.outputs) {
    if (output.continues) progress.set.insert({output.continues->spare, output.continues->isKept});
  }
  progress.run(plan.steps);
  for (const Endpoint& output : plan.outputs) {
    progress.use(Address{output.storage});
    for (const Expr dim : output.shape) progress.use(dim);
  }
}

}  // namespace kiln
