// What the compiler asks of a target.
#pragma once

#include "lib/kernel/device_code.h"
#include "lib/kernel/implementation.h"

namespace kiln {

/// Takes a file for --dump-dir. Empty when nothing is dumped.
using DumpFile = std::function<void(const std::string& name, std::string_view text)>;

struct Pass {
  std::string name;
  /// The lowest -O at which it runs. Those at 0 are needed for a module and cannot be disabled.
  int level;
  std::function<void(Graph&)> run;
  bool applies = true;  ///< To this target, with these options.
  /// Whether it makes kernels that serve several nodes, whose time the tuner could charge to no one of them.
  bool sharesKernels = false;
};

class Backend {
 public:
  /// Emits the work at one index. Where the index has lanes, `mask` says which of them exist.
  using MapBody = std::function<void(LoopBuilder& code, const Exprs& index, Expr mask)>;

  Backend(Target target, const DeviceTraits& traits) : target(std::move(target)), traits(traits) {}
  virtual ~Backend() = default;

  /// Every op's strategy. An op with no legal entry here goes to the generic emitters.
  const std::vector<const Implementation*>& implementations() const { return implementations_; }

  /// The backend's own graph passes, which run on fused groups.
  virtual std::vector<Pass> passes() const { return {}; }
  /// Its last word on the plan, before memory is planned.
  virtual void finishPlan(Plan&) const {}

  /// The generic map emitter: a stage that runs `body` at every index of `domain`, walking it in the order of
  /// its layout. It may call `body` several times, and with lanes only if `vectorize`.
  virtual void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize,
                       const MapBody& body) const = 0;
  /// The generic row emitter: stages that run the anchor's `OpDef::row` on every row.
  virtual void emitRows(Kernel& kernel) const = 0;

  /// What copying a tensor into another layout takes, on the scale of Implementation::seconds.
  virtual double copySeconds(double bytes) const = 0;

  /// `name` starts the names that the module exports.
  virtual DeviceCode compile(const Plan& plan, const std::string& name, const DumpFile& dump) const = 0;

  /// Null for a node that the generic emitters compute.
  const Implementation* implementationOf(const Node& node) const;
  /// The name that `inspect` shows for a group with this anchor.
  std::string describe(const Node& anchor) const;
  /// See KernelSummary::peakFlops.
  double peakFlopsOf(const Node& group) const;
  /// Writes the stages of a group, by its anchor's schedule or by the generic emitters.
  void schedule(Kernel& kernel) const;
  /// On a CPU: computes `box` of a conv's or a pool's group within one task of `host`, which decides how work
  /// is cut. The schedule must need no workspace and gather no moments.
  void scheduleBox(Kernel& host, LoopBuilder& task, Ports& ports, const Box& box) const;

  const Target target;
  const DeviceTraits traits;

 protected:
  void offer(std::unique_ptr<Implementation> implementation) {
    implementations_.push_back(owned_.emplace_back(std::move(implementation)).get());
  }

 private:
  std::vector<std::unique_ptr<Implementation>> owned_;
  std::vector<const Implementation*> implementations_;
};

}  // namespace kiln
