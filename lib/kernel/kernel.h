// A fused group on its way to becoming loop IR.
#pragma once

#include "lib/kernel/plan.h"
#include "lib/kernel/ports.h"

namespace kiln {

/// What the shared passes must know of a device. Its backend fills this in.
struct DeviceTraits {
  size_t mostKernelInputs = SIZE_MAX;
  int vectorBytes = 0;  ///< Of one thread; 0 where threads work on scalars.
  int storageAlignment = kStorageAlignment;
  bool hasCaches = false;          ///< A task has large scratch in cache, and scattered stores are slow.
  bool hasCostlyLaunches = false;  ///< A launch that is saved is worth some repeated arithmetic.
  bool hasSlowGathers = false;     ///< A conv of a few channels does well to load whole rows.
  bool hasDoubles = true;
  bool hasImages = false;
  bool allowsBarriersInBranches = true;
  bool alignsEndpoints = true;         ///< Inputs and outputs are as aligned as other storage.
  bool takesStridedEndpoints = false;  ///< As a Continuation needs.
  bool storesHalves = false;           ///< Converting to and from the type of --precision is quick.
};

/// What a schedule works on: the ports, the knobs, and the launches that it has written so far.
class Kernel {
 public:
  struct Stage {
    Function function;
    Expr blocks;
    bool followsRounds = false;  ///< It runs once, after all rounds of the others.
  };
  using StageBody = std::function<void(LoopBuilder& code, Expr block, Expr thread)>;

  Kernel(Ports& ports, const Target& target, const DeviceTraits& traits)
      : ports(ports), node(ports.anchor()), target(target), traits(traits) {}

  int64_t knob(std::string_view name) const;

  /// A name for an expression of sizes, which the host works out and passes in.
  Expr parameter(std::string name, Expr value);

  /// Memory that lasts from stage to stage.
  Buffer workspace(std::string name, DType dtype, Expr size);

  /// Adds a launch, which starts once the one before has finished. Its parameters follow from what it uses.
  /// No stage runs when the group's output is empty.
  void stage(std::string name, Expr blocks, int threadsPerBlock, const StageBody& body);

  /// Makes the whole list of stages run `count` times, and returns the number of the round. A schedule
  /// bounds its workspaces by working in rounds.
  Expr repeat(Expr count);

  Ports& ports;
  const Node& node;
  const Target& target;
  const DeviceTraits& traits;
  Expr threads = threadCount();  ///< That a CPU schedule cuts its tasks for.
  Substitution parameters;
  std::vector<Buffer> workspaces;
  std::vector<Stage> stages;
  Expr round = 0, rounds = 1;
};

/// Sets a function's buffers and scalars to those that its body uses.
void inferParameters(Function& function);

/// The axis along which neighbours lie side by side in memory, or -1 if every extent is 1.
int64_t innermostAxis(const TensorType& type);
/// The innermost axis of an image or a volume, NHWC or NCHW, if its extent is fixed; otherwise -1.
int64_t texelAxis(const TensorType& type);

}  // namespace kiln
