#include "lib/kernel/fallback.h"

#include <algorithm>
#include <utility>

#include "lib/kernel/fallback/plain_sums.h"

namespace kiln {
namespace {

void emitPlainSums(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage) {
  code.comment("there is no all-clear: compute plain sums");
  if (kernel.traits.hasCaches && !kernel.node.is("sparse_product") &&
      !PlainWeights(kernel).areMaskedByChannel()) {
    emitSumsInScratch(kernel, code, stage);
  } else {
    emitSumsInRegisters(kernel, code, stage);
  }
}

bool hasBarrier(const Block& block) {
  bool found = false;
  walk(block, [&](const Stmt& statement) { found |= std::holds_alternative<stmt::Barrier>(statement); });
  return found;
}

void maskGlobalStores(Block& block, Expr mask) {
  for (Stmt& statement : block) {
    for (Block* nested : nestedBlocksOf(statement)) maskGlobalStores(*nested, mask);
    auto* store = std::get_if<stmt::Store>(&statement);
    if (store != nullptr && store->to.buffer->scope == Scope::Global) store->to.mask = store->to.mask && mask;
  }
}

}  // namespace

void forEachPiece(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage, Expr count,
                  const LoopBuilder::LoopBody& body) {
  const Function& function = stage.function;
  const Expr each =
      kernel.parameter("pieces", ceilDiv(count, max(stage.blocks, 1) * function.threadsPerBlock));
  code.loop("turn", each, [&](Expr turn) {
    const Expr number = (function.block * each + turn) * function.threadsPerBlock + function.thread;
    code.when(number < count, [&] {
      const Expr piece = makeCounter("piece", count);
      code.emit(stmt::Let{piece, number});
      body(piece);
    });
  });
}

void addFallback(Kernel& kernel) {
  if (!isGuarded(kernel.node)) return;
  const auto widest = std::ranges::max_element(kernel.stages, {}, [](const Kernel::Stage& stage) {
    return typicalValue(stage.blocks) * stage.function.threadsPerBlock;
  });
  for (Kernel::Stage& stage : kernel.stages) {
    LoopBuilder code;
    const Expr isClear = kernel.ports.load(code, ownOperandCount(kernel.node) + kAllClear, {});
    Block plain = code.collect([&] {
      if (&stage == &*widest)
        code.when(stage.followsRounds || eq(kernel.round, 0), [&] { emitPlainSums(kernel, code, stage); });
    });
    Block fast = std::move(stage.function.body);
    // Such a stage always runs, and only its stores depend on the all-clear.
    if (!kernel.traits.allowsBarriersInBranches && hasBarrier(fast)) {
      maskGlobalStores(fast, isClear);
      for (Stmt& statement : std::exchange(fast, {})) code.emit(std::move(statement));
    }
    code.emit(stmt::If{isClear, std::move(fast), std::move(plain)});
    stage.function.body = code.finish();
  }
}

}  // namespace kiln
