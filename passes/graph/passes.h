// The graph passes. lib/driver/pipeline.cpp puts them in order.
#pragma once

#include "lib/graph/graph.h"
#include "lib/kernel/backend.h"

namespace kiln {

/// Replaces each node whose inputs are constant with its value, unless that would only inflate the module.
void foldConstants(Graph& graph);
void foldConstantsExcept(Graph& graph, const std::function<bool(const Node&)>& keep);

/// Turns convs and matmuls of 8-bit quantized operands into integer ones.
void raiseQuantized(Graph& graph);

/// Divides the scale of a `quantize` into the scales before it, and moves bytes where the model moves floats.
void foldRequantization(Graph& graph);

/// Applies algebraic identities, and drops movement that cancels out.
void simplify(Graph& graph);

/// Keeps one of each set of nodes that compute the same thing.
void eliminateCommonSubexpressions(Graph& graph);

/// Turns layer and RMS norms that an exporter spelled out back into `normalize`.
void raiseNorms(Graph& graph);

/// Joins two matmuls and the softmax between them into `attention`, where the backend has a schedule for it.
void raiseAttention(Graph& graph, const Backend& backend);

/// Moves constant per-channel scales, such as batch norm's, into the weights of the conv or matmul before.
void foldScales(Graph& graph);

/// Rewrites a transposed conv as a plain one that computes all phases of the stride as extra channels.
void expandTransposedConvs(Graph& graph);

/// Reduces over a whole image or volume in two steps, which spreads over threads and reads memory once. A
/// norm becomes its statistics and an elementwise tail that can fuse into the next conv.
void splitLongRows(Graph& graph);

struct SelectionOptions {
  /// Each is part of an implementation's name, with knobs if wanted: "winograd.f2x2x2" or "direct:rows=4".
  /// It wins wherever it is legal; "generic" means the generic emitters.
  std::vector<std::string> forced;
  /// Passes over whatever would make a node's weights grow by more than this factor.
  double maxWeightGrowth = 1e9;
  /// ONNX nodes that `Target::precision` does not apply to.
  std::vector<std::string> keptInFp32;
  /// A choice that overrides the estimates, such as a tuning record's.
  std::function<std::optional<Choice>(const Node&)> recorded;
};
/// Stores on each node how it will be computed. No later pass chooses again.
void selectImplementations(Graph& graph, const Backend& backend, const SelectionOptions& options);

/// Lets each implementation rewrite its node to take packed or Winograd-transformed weights.
void alterOpLayout(Graph& graph, const Backend& backend);

/// Stores a tensor now and then in a long chain of views, whose index arithmetic would grow without end.
void boundViewChains(Graph& graph);

/// Gives every tensor a layout, following its producer's, and adds a `copy` where a consumer needs another.
/// Afterwards each result is the plain output of a kernel of its own.
void propagateLayouts(Graph& graph, const Backend& backend);

/// Has the producers of a concat's parts write straight into its output. Marks such a concat "in_place".
void placeConcats(Graph& graph);

/// Wraps every computing node in a "fused" group, which will be one kernel. Without `merge`, only views join
/// their consumers.
void fuse(Graph& graph, const Backend& backend, bool merge = true);

}  // namespace kiln
