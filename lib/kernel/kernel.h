// A fused group on its way to becoming loop IR.
#pragma once

#include "lib/kernel/ports.h"
#include "lib/target/target.h"

namespace kiln {

/// What a schedule works on: the ports, the knobs, and the launches that it has written so far.
class Kernel {
 public:
  struct Stage {
    Function function;
    Expr blocks;
    bool followsRounds = false;  ///< It runs once, after all rounds of the others.
  };
  using StageBody = std::function<void(LoopBuilder& code, Expr block, Expr thread)>;

  Kernel(Ports& ports, const Target& target) : ports(ports), node(ports.anchor()), target(target) {}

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
