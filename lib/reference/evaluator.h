// A plain evaluator of the graph IR. Tests compare every implementation with it, and constant folding runs
// on it. It shares no code with the ops' own definitions. Layouts are ignored: every tensor is row-major.
#pragma once

#include <functional>

#include "lib/graph/graph.h"

namespace kiln {

struct EvaluateOptions {
  /// Keeps every float in F64, results included. Only a cast to a narrower type rounds.
  bool wide = true;
  /// Sees each value that a node computes, those in regions too, and may put another in its place.
  std::function<void(const Value&, Tensor&)> observer;
};

/// The graph's symbols take their values from the shapes of `inputs`. An input that does not fit, a failed
/// guard and an index out of range are UserErrors.
std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const EvaluateOptions& options = {});

/// One node whose shapes are static, in its declared dtypes. A result may share storage with an input.
std::vector<Tensor> evaluateNode(const Node& node, const std::vector<Tensor>& inputs);

}  // namespace kiln
