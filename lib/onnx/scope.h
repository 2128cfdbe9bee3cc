// The names of one ONNX graph or function body, and the walk that imports its nodes.
#pragma once

#include "lib/onnx/region.h"
#include "lib/onnx/source.h"

namespace kiln::frontend {

/// What an ONNX name stands for: a tensor, a sequence, or neither (an empty optional, or an omitted input).
/// Sequences and optionals exist only while importing. An optional that has a value is that value.
struct Item {
  Item() = default;
  Item(Val tensor) : tensor(tensor) {}
  static Item sequenceOf(Vals elements);

  bool present() const { return tensor.defined() || sequence.has_value(); }

  Val tensor;
  std::optional<Vals> sequence;
};
using Items = std::vector<Item>;

class Scope {
 public:
  /// The scope of the main graph.
  Scope(const SourceModel& model, Region& region);
  /// The scope of a subgraph, whose nodes go to `region`.
  Scope(Scope& parent, Region& region);

  /// Imports the graph's nodes and returns its outputs. An absent argument leaves its input to the
  /// initializer of the same name, if there is one.
  Items run(const SourceGraph& graph, const Items& arguments);

  Region& region() const { return region_; }
  /// The node's attributes, with references to those of the enclosing function's call resolved.
  Attributes attributesOf(const SourceNode& node) const;

 private:
  Item find(const std::string& name);
  Item bring(Item item) const;
  void importNode(const SourceNode& node);
  Items callFunction(const SourceNode& node, const SourceFunction& function, Items arguments);
  void define(const std::string& name, Item item);

  const SourceModel& model_;
  Region& region_;
  Scope* parent_ = nullptr;
  const SourceGraph* graph_ = nullptr;
  const Opsets* opsets_;
  const Attributes* callAttributes_ = nullptr;
  std::string prefix_;  ///< Of the names of nodes and values: the calls that led here.
  int depth_ = 0;
  std::shared_ptr<int64_t> nodesImported_;
  std::unordered_map<std::string, Item> items_;
};

}  // namespace kiln::frontend
