// The names of one ONNX graph or function body, and the walk that imports its nodes.
#pragma once

#include "lib/onnx/region.h"
#include "lib/onnx/source.h"

namespace kiln::frontend {

/// The shape that a tensor has when a condition on sizes holds.
struct Form {
  Expr when;
  Shape shape;
};

/// What an ONNX name stands for: a tensor, a sequence, or neither (an empty optional, or an omitted input).
/// Sequences and optionals exist only while importing. An optional that has a value is that value.
struct Item {
  Item() = default;
  Item(Val tensor) : tensor(tensor) {}
  static Item sequenceOf(Vals elements);

  bool present() const { return tensor.defined() || sequence.has_value(); }

  Val tensor;
  /// For a tensor whose rank only a run can tell: see forms.h. `tensor` then holds its elements in any shape.
  std::vector<Form> forms;

  std::optional<Vals> sequence;
  /// A sequence of dynamic length has two more parts before `sequence`. Within a loop's body the first is all
  /// that earlier trips made, which goes by the address of the loop's own item and cannot be read.
  const Item* earlierTrips = nullptr;
  Val stacked;  ///< Then elements of one shape, along axis 0.
};
using Items = std::vector<Item>;

/// What the scopes of one import share.
struct ImportState {
  int64_t nodesImported = 0;
  Val seed;  ///< Of the random ops, if the model takes one at run time.
  bool repeatsDraws = false;

  // Whether a Squeeze with no axes, and an If whose branches differ in rank, may give a tensor several forms.
  bool squeezeHasForms = false, ifHasForms = false;
  bool madeForms = false;

  /// The dynamic lengths of the sequences whose last element may be shorter than the others.
  Exprs unevenLengths;
};

class Scope {
 public:
  /// The scope of the main graph.
  Scope(const SourceModel& model, Region& region, ImportState& state);
  /// The scope of a subgraph, whose nodes go to `region`.
  Scope(Scope& parent, Region& region);

  /// Imports the graph's nodes and returns its outputs. An absent argument leaves its input to the
  /// initializer of the same name, if there is one.
  Items run(const SourceGraph& graph, const Items& arguments);

  Region& region() const { return region_; }
  ImportState& state() const { return state_; }
  /// `item`, which may belong to a scope around this one.
  Item bring(Item item) const;
  /// The node's attributes, with references to those of the enclosing function's call resolved.
  Attributes attributesOf(const SourceNode& node) const;

 private:
  Item find(const std::string& name);
  void importNode(const SourceNode& node);
  Items outputsOf(const SourceNode& node, Items inputs);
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
  ImportState& state_;
  std::unordered_map<std::string, Item> items_;
};

}  // namespace kiln::frontend
