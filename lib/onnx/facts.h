// What the importer knows about a graph's values before it runs: which are constants, and which hold sizes.
//
// Exporters compute shapes with small integer tensors. Following those element by element, as expressions,
// turns Shape -> Gather -> arithmetic -> Concat -> Reshape into plain dims. It works on the core ops, so it
// sees through every ONNX op that is built from them.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lib/graph/graph.h"

namespace kiln::frontend {

/// An element of a small tensor. Only floats have a denominator, and Bool is 0 or 1.
struct Element {
  Expr numerator;  ///< Undefined where nothing is known.
  int64_t denominator = 1;
};
using Elements = std::vector<Element>;

class Facts {
 public:
  explicit Facts(const Graph& graph) : graph_(graph) {}

  /// Whether `value` follows from constants alone.
  bool isConstant(const Value* value);
  /// Evaluates a constant.
  Tensor valueOf(const Value* value);
  /// The nodes that compute a constant, in order.
  static std::vector<const Node*> nodesBehind(const Value* value,
                                              const std::function<bool(const Value*)>& have);

  /// The elements of an integer or Bool tensor of static shape, undefined where they are not known.
  Exprs sizesIn(const Value* value);
  /// The same, if it is small, is no constant, and all are known.
  std::optional<Exprs> symbolicSizesIn(const Value* value);

 private:
  void catchUp();
  void learn(const Node& node);
  Elements elementsOf(const Value* value);
  Elements rearranged(const Node& node);
  Elements computed(const Node& node);

  const Graph& graph_;
  size_t nodesSeen_ = 0;
  std::unordered_set<const Value*> constants_;
  std::unordered_map<const Value*, Tensor> evaluated_;
  std::unordered_map<const Value*, Elements> symbolic_;
};

/// The element that an elementwise `node` computes, or an unknown one.
Element applyToElements(const Node& node, const Elements& operands);
/// A constant as an element. A float is known only if it is a short binary fraction, so that arithmetic with
/// it and a size does not round.
Element elementAt(const Tensor& tensor, int64_t index);

}  // namespace kiln::frontend
