// The graph IR: typed SSA, with nodes listed in an order in which they can run.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lib/graph/op_name.h"
#include "lib/graph/tensor_type.h"

namespace kiln {

struct Node;
struct OpDef;

struct Value {
  TensorType type;
  Node* producer = nullptr;  ///< Null for a graph's parameter.
  std::string name;          ///< From the model, where it has one.
  int uses = 0;              ///< Kept current only while `rewrite` runs.

  DType dtype() const { return type.dtype; }
  const Shape& shape() const { return type.shape; }
  int rank() const { return type.rank(); }
  /// The data, if this is the result of a `constant` node.
  const Tensor* constant() const;
  /// The producer, if its op has this name.
  Node* producedBy(OpName op) const;
};
using Values = std::vector<Value*>;

/// The value of a constant with one element.
inline std::optional<double> scalarOf(const Value* value) {
  const Tensor* tensor = value->constant();
  return tensor != nullptr && tensor->size() == 1 ? std::optional(tensor->getDouble(0)) : std::nullopt;
}

/// A region is a graph too. It sees nothing of the graph around it but its parameters and the symbols.
struct Graph {
  std::vector<std::unique_ptr<Value>> params;
  std::vector<std::unique_ptr<Node>> nodes;
  Values results;

  Value* addParam(TensorType type, std::string name = "");
};

using Attr = std::variant<int64_t, double, std::string, DType, Ints, Expr, Exprs, Tensor>;
using Attrs = std::map<std::string, Attr, std::less<>>;

/// The values of a schedule's knobs.
using Config = std::map<std::string, int64_t, std::less<>>;

/// How a node will be computed. Made once, by select-implementations.
struct Choice {
  /// An implementation that was considered: its best estimate in seconds, or why it is not legal.
  struct Option {
    std::string impl;
    double seconds = 0;
    std::string refusal;
  };
  std::string impl;  ///< Empty for the generic emitters.
  Config config;
  std::vector<Option> considered;
};

/// What the importer and the passes note on a node for later passes. Its attributes say what it computes.
struct Marks {
  /// A step of a formula that is continuous as a whole and makes no outliers, such as the comparison in a
  /// leaky ReLU, the division in a sigmoid, or the floor in linear sampling.
  bool isContinuous = false;
  /// The result feeds an op that is not continuous, so it must be that of plain f32 arithmetic: no Winograd,
  /// no 16-bit operands or storage, and no flushing of denormals.
  bool isExact = false;
  bool isNormScaling = false;    ///< A product of input 0 with the scale that a norm has found from it.
  bool isInPlace = false;        ///< A concat whose parts are written straight into its result.
  bool runsAtLoad = false;       ///< It never folds, and runs once when a context is created.
  bool reportsProgress = false;  ///< A loop whose trips count in a run's progress.
  bool isChained = false;        ///< A group whose result lies only in the scratch of the next one's tasks.
  Ints taskBox;                  ///< Of the group that ends such a chain: what one task computes.
  /// A concat or scatter whose result may lie where input 0 does: the room that the caller left after it.
  Expr spare;
  int firstFallback = 0;  ///< Of a guarded product's inputs: see fallback_operands.h.
  Ints realTaps;          ///< See real_taps.h.

  bool operator==(const Marks&) const = default;
};

struct Node {
  const OpDef* op = nullptr;
  Values inputs;
  Attrs attrs;
  std::vector<Graph> regions;
  std::vector<std::unique_ptr<Value>> outputs;
  std::vector<std::string> origins;  ///< The ONNX nodes that it came from.
  Choice choice;
  Marks marks;

  bool is(OpName name) const;
  Value* output(int i = 0) const { return outputs[i].get(); }

  const Attr& attr(std::string_view name) const;
  template <typename T>
  const T& get(std::string_view name) const {
    return std::get<T>(attr(name));
  }
  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  bool flag(std::string_view name) const { return integer(name) != 0; }
};

/// The graph's parameters are the model's inputs; each of their dims is a constant or a bare symbol.
struct Model {
  Graph graph;
  std::vector<std::string> outputNames;
};

/// A copy of `node` that reads `inputs`. Regions are copied too; tensor data is shared.
std::unique_ptr<Node> clone(const Node& node, Values inputs);
Graph clone(const Graph& graph);

/// The place of a node among a graph's nodes, or of a value among its parameters or a node's outputs.
template <typename Item>
size_t positionIn(const std::vector<std::unique_ptr<Item>>& items, const Item* item) {
  return std::ranges::find(items, item, &std::unique_ptr<Item>::get) - items.begin();
}

/// Appends those of `more` that `origins` lacks.
void addOrigins(std::vector<std::string>& origins, const std::vector<std::string>& more);

/// Throws an InternalError unless every value is defined before its use and has the type that its op infers.
void verify(const Graph& graph);

std::string toString(const Config& config);

}  // namespace kiln
