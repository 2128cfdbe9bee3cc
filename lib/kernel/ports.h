// Fusion happens here. A schedule reads its op's inputs and writes its results through ports, and the ports
// emit whatever the group computes before and after that op, and the addressing that each layout needs.
#pragma once

#include <unordered_map>

#include "lib/graph/group.h"

namespace kiln {

class Ports {
 public:
  /// The buffers hold the inputs and the outputs of the "fused" node `group`.
  Ports(const Node& group, std::vector<Buffer> inputs, std::vector<Buffer> outputs);

  const Node& anchor() const { return *anchor_; }

  /// The anchor's input at a logical index, in its compute type. Zero where `mask` is false, which makes
  /// padding apply after the prologue.
  Expr load(LoopBuilder& code, int input, const Exprs& index, Expr mask = true);
  /// Hands the anchor's result at a logical index to the epilogue, and stores and returns what comes of it.
  Expr store(LoopBuilder& code, const Exprs& index, Expr value, Expr mask = true, int output = 0);

  /// Computes and stores the group's element at an index of the anchor's output, by the anchor's definition.
  void emitElement(LoopBuilder& code, const Exprs& index, Expr mask);
  /// The inputs as an op's definition reads them, under `mask`.
  std::unique_ptr<Operands> operands(LoopBuilder& code, Expr mask = true);
  /// What a Procedure, which has no epilogue, has stored so far.
  Expr loadOutput(LoopBuilder& code, const Exprs& index);

  /// The group's `moments` node, or null. It is the anchor, or else it measures the group's stored result,
  /// and the schedule must gather it.
  const Node* moments() const { return moments_; }
  /// An element that the moments are of. One of the group's result must have been stored by this thread.
  Expr loadMeasured(LoopBuilder& code, const Exprs& index, Expr mask);
  void storeMoments(LoopBuilder& code, const Exprs& index, Expr mean, Expr variance, Expr mask);

  /// Where an input's element lies, if nothing but views stand between it and memory.
  std::optional<Access> locate(int input, const Exprs& index);

  /// The loads that reading an input at `index` would make, or writing a result there. For prefetching.
  std::vector<Access> loadsBehind(int input, const Exprs& index);
  std::vector<Access> accessesAfter(const Exprs& index);

  /// Has `scratch` stand for a parameter or a result of the group's body, of which it holds only `box`.
  void holdInScratch(const Value* tensor, Buffer scratch, const Box& box);
  /// Makes the anchor a smaller one, whose whole result is `box` of the group's anchor's.
  void crop(const Box& box);

  /// One int32, set when the run must fail with `faultMessage`, which is empty if that cannot happen.
  const Buffer& faultBuffer() const { return faultBuffer_; }
  const std::string& faultMessage() const { return faultMessage_; }

 private:
  class Evaluation;
  class NodeOperands;

  Expr offsetOf(const Value* tensor, Exprs index) const;
  Expr loadTensor(LoopBuilder& code, const Value* tensor, const Exprs& index, Expr mask) const;
  void storeTensor(LoopBuilder& code, const Value* tensor, const Place& place, Expr value) const;

  const Graph& body_;
  const Node* anchor_ = nullptr;
  const Node* moments_ = nullptr;
  /// The nodes that depend on the anchor, in order.
  std::vector<const Node*> epilogue_;
  std::unordered_map<const Value*, Buffer> buffers_;
  std::unordered_map<const Value*, Box> held_;
  const Node* uncropped_ = anchor_;
  Graph cropped_;
  Exprs corner_;  ///< Where a cropped anchor's result starts in that one's.
  Buffer faultBuffer_;
  std::string faultMessage_;
};

}  // namespace kiln
