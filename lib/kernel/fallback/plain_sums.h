// The two ways in which a fallback computes its product, and the weights that both read.
#pragma once

#include "lib/graph/fallback_operands.h"
#include "lib/kernel/kernel.h"

namespace kiln {

/// The filter of a guarded conv. A place in it is a tap, a channel of the group, and an output with `lanes`.
class PlainWeights {
 public:
  explicit PlainWeights(Kernel& kernel);

  Expr at(LoopBuilder& code, const Exprs& place, Expr hasOutput) const;
  Expr isReal(LoopBuilder& code, const Exprs& place, Expr hasOutput) const;
  /// Whether `isReal` depends on the channel.
  bool areMaskedByChannel() const;

  /// The outputs that a vector holds, within one panel of any prepared weight.
  int lanes = 1;

 private:
  bool areRecovered() const;
  Expr load(LoopBuilder& code, FallbackOperand operand, const Exprs& index, Expr mask = true) const;

  Ports& ports_;
  const Node& node_;
};

/// Shares `count` pieces of work among the threads of a stage, neighbours to neighbouring threads.
void forEachPiece(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage, Expr count,
                  const LoopBuilder::LoopBody& body);

/// For any product and target: it needs no memory.
void emitSumsInRegisters(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage);

/// For a conv on a CPU with scratch, where it is several times as fast.
void emitSumsInScratch(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage);

}  // namespace kiln
