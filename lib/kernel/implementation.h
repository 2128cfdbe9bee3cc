// One way to compute an op on a target. An op's strategy is the list of these that its backend offers.
#pragma once

#include <optional>

#include "lib/graph/builder.h"
#include "lib/kernel/kernel.h"

namespace kiln {

/// What may be computed on the way into an anchor. A prologue runs once for each load, so it pays only where
/// a schedule copies that input anyway.
enum class Prologue : uint8_t {
  Views,
  Elementwise,
  Movement,  ///< Padding of any kind too.
};

/// The data on which a schedule answers otherwise than its op's definition. See fallback.h.
enum class Hazard : uint8_t {
  None,
  NonFinite,  ///< It multiplies by other zeros than the definition does.
  Outliers,   ///< Its rounding error reaches results that do not depend on the value that caused it.
};

class Implementation {
 public:
  Implementation(std::string name, OpName op) : name(std::move(name)), op(op) {}
  virtual ~Implementation() = default;

  // Asked by select-implementations, of the node as the model has it.

  /// Why this cannot compute `node`, or nothing if it can.
  virtual std::string refusal(const Node& node, const Target& target) const = 0;
  /// Configs worth comparing by their estimates; at least one, and all legal.
  virtual std::vector<Config> configs(const Node& node, const Target& target) const = 0;
  virtual double seconds(const Node& node, const Config& config, const Target& target) const = 0;
  /// Legal configs that differ from `config` in a knob or so. They reach what `configs` leaves out.
  virtual std::vector<Config> neighbors(const Node&, const Config&, const Target&) const { return {}; }
  /// What a config adds to the name, such as ".f4x4x4".
  virtual std::string variant(const Config&) const { return ""; }
  /// The size of the weights once prepared, over their size in the model.
  virtual double weightGrowth(const Node&, const Config&) const { return 1; }
  /// By how much it magnifies the rounding error of a direct sum.
  virtual double errorGrowth(const Node&, const Config&) const { return 1; }
  /// The relative error that its transforms add to that of operands with 16 bits.
  virtual double addedRoundingError(const Node&, const Config&) const { return 0; }
  /// Whether it takes up the offer of --precision, and rounds operands that the model has not.
  virtual bool roundsOperands(const Node&) const { return false; }
  virtual Hazard hazard() const { return Hazard::None; }
  /// Whether a sum's operands are rounded to one scale, which an outlier under a zero tap then sets too.
  virtual bool sharesScales() const { return false; }

  /// Asked by alter-op-layout: the node rewritten to take prepared weights, or no value to leave it.
  virtual Val alter(GraphBuilder&, const Node&, const Target&) const { return {}; }

  // Asked of the node before it is altered, to price its layouts, and after.

  /// The order in which the axes of an input must lie, if it matters.
  virtual std::optional<Ints> inputOrder(const Node&, int /*input*/) const { return std::nullopt; }
  virtual Layout outputLayout(const Node&) const { return {}; }
  virtual Prologue prologue(const Node&, int /*input*/) const { return Prologue::Views; }
  /// Whether the schedule can find the `moments` of each channel of what it stores: see Ports::moments.
  virtual bool gathersMoments(const Node&) const { return false; }

  // Asked of the node once it is altered.

  /// The time that the chosen config keeps a CPU's multipliers busy, over that of a direct product in f32.
  virtual double arithmeticShare(const Node&, const Target&) const { return 1; }
  /// Whether the schedule keeps data from stage to stage, and so cannot run within another kernel's task.
  virtual bool needsWorkspace(const Node&) const { return false; }

  virtual void schedule(Kernel& kernel) const = 0;

  /// Stable and dotted, such as "cpu.conv.winograd".
  const std::string name;
  const OpName op;
};

}  // namespace kiln
