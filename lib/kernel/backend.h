// What the compiler asks of a target.
#pragma once

#include "lib/kernel/device_code.h"
#include "lib/kernel/implementation.h"

namespace kiln {

/// Takes a file for --dump-dir. Empty when nothing is dumped.
using DumpFile = std::function<void(const std::string& name, std::string_view text)>;

class Backend {
 public:
  /// Emits the work at one index. Where the index has lanes, `mask` says which of them exist.
  using MapBody = std::function<void(LoopBuilder& code, const Exprs& index, Expr mask)>;

  explicit Backend(Target target) : target(std::move(target)) {}
  virtual ~Backend() = default;

  /// Every op's strategy. An op with no legal entry here goes to the generic emitters.
  virtual const std::vector<const Implementation*>& implementations() const = 0;

  /// The generic map emitter: a stage that runs `body` at every index of `domain`, walking it in the order of
  /// its layout. It may call `body` several times, and with lanes only if `vectorize`.
  virtual void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize,
                       const MapBody& body) const = 0;
  /// The generic row emitter: stages that run the anchor's `OpDef::row` on every row.
  virtual void emitRows(Kernel& kernel) const = 0;

  /// What copying a tensor into another layout takes, on the scale of Implementation::seconds.
  virtual double copySeconds(double bytes) const = 0;

  virtual DeviceCode compile(const std::vector<Function>& functions, const DumpFile& dump) const = 0;

  /// Null for a node that the generic emitters compute.
  const Implementation* implementationOf(const Node& node) const;
  /// The name that `inspect` shows for a group with this anchor.
  std::string describe(const Node& anchor) const;
  /// Writes the stages of a group, by its anchor's schedule or by the generic emitters.
  void schedule(Kernel& kernel) const;

  const Target target;
};

}  // namespace kiln
