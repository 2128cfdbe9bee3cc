// The graph passes. lib/driver/pipeline.cpp puts them in order.
#pragma once

#include <cmath>

#include "lib/kernel/backend.h"

namespace kiln {

/// Replaces each node whose inputs are constant with its value, unless that would only inflate the module.
void foldConstants(Graph& graph);
void foldConstantsExcept(Graph& graph, const std::function<bool(const Node&)>& keep);

/// Keeps the weights of matmuls that are dequantized from a few bits, or in blocks, as they are stored.
void raiseLowBit(Graph& graph);

/// Lets the caller keep an input in place where an output only adds to it.
void continueCaches(Graph& graph);

/// Folds all but what would turn bytes into wider numbers.
void foldAroundBytes(Graph& graph);

/// Turns convs and matmuls of 8-bit quantized operands into integer ones.
void raiseQuantized(Graph& graph);

/// Divides the scale of a `quantize` into the scales before it, and moves bytes where the model moves floats.
void foldRequantization(Graph& graph);

/// Turns gathers and scatters whose indices count evenly into slices and concats.
void raiseSlices(Graph& graph);

/// Applies algebraic identities, and drops movement that cancels out.
void simplify(Graph& graph);

/// Keeps one of each set of nodes that compute the same thing.
void eliminateCommonSubexpressions(Graph& graph);

/// Turns layer and RMS norms that an exporter spelled out back into `normalize`.
void raiseNorms(Graph& graph);

/// Turns instance, group and channel norms into statistics and an elementwise step, which other kernels
/// absorb.
void splitNorms(Graph& graph, const Backend& backend);

/// Moves a nearest-neighbour upsampling after the ops that can as well work on the smaller tensor.
void delayUpsampling(Graph& graph);

/// Joins two matmuls and the softmax between them into `attention`, where the backend has a schedule for it.
void raiseAttention(Graph& graph, const Backend& backend);

/// Moves constant per-channel scales, such as batch norm's, into the weights of the conv or matmul before.
void foldScales(Graph& graph);

/// Rewrites a transposed conv as a plain one that computes all phases of the stride as extra channels, unless
/// the backend has a schedule for it.
void expandTransposedConvs(Graph& graph, const Backend& backend);

/// Marks the nodes whose results feed an op that is not continuous: see Marks::isExact.
void markExact(Graph& graph);

struct SelectionOptions {
  /// Each is part of an implementation's name, with knobs if wanted: "winograd.f2x2x2" or "direct:rows=4".
  /// It wins wherever it is legal; "generic" means the generic emitters.
  std::vector<std::string> forced;
  /// Passes over whatever would make a node's weights grow by more than this factor.
  double maxWeightGrowth = INFINITY;
  /// ONNX nodes that `Target::precision` does not apply to.
  std::vector<std::string> keptInFp32;
  /// A choice that overrides the estimates, such as a tuning record's.
  std::function<std::optional<Choice>(const Node&)> recorded;
  /// Whether the user's records have the node, which must then keep its form.
  std::function<bool(const Node&)> isRecorded;
};
/// Rewrites a conv after an upsampling, or a dilated one, where the backend's estimates favour the other
/// form.
void chooseConvForms(Graph& graph, const Backend& backend, const SelectionOptions& options);
/// Stores on each node how it will be computed. No later pass chooses again.
void selectImplementations(Graph& graph, const Backend& backend, const SelectionOptions& options);

/// Gives an all-clear to each product that would answer wrongly on outliers, where one could reach it and the
/// error could show. See lib/kernel/fallback.h.
void guardProducts(Graph& graph, const Backend& backend);

/// Moves a skip connection's activation past the concat, so that it needs no kernel of its own.
void delayActivations(Graph& graph, const Backend& backend);

/// Reduces over a whole image or volume in two steps, which spreads over threads and reads memory once.
void splitLongRows(Graph& graph);

/// Lets each implementation rewrite its node to take packed or Winograd-transformed weights.
void alterOpLayout(Graph& graph, const Backend& backend);

/// Leaves Winograd's weight transforms to the plan's setup. See Marks::runsAtLoad.
void deferWeightTransforms(Graph& graph, const Backend& backend);

/// Stores a tensor now and then in a long chain of views, whose index arithmetic would grow without end.
void boundViewChains(Graph& graph);

/// Gives every tensor a layout, following its producer's, and adds a `copy` where a consumer needs another.
/// Afterwards each result is the plain output of a kernel of its own.
void propagateLayouts(Graph& graph, const Backend& backend);

/// Has the producers of a concat's parts write straight into its output.
void placeConcats(Graph& graph);

/// Wraps every computing node in a "fused" group, which will be one kernel. Without `merge`, only views join
/// their consumers.
void fuse(Graph& graph, const Backend& backend, bool merge = true);

/// Lets a kernel find the mean and variance of each channel that it stores, where its schedule can.
void gatherMoments(Graph& graph, const Backend& backend);
/// Stores the tensors between products as `dtype`, which has 16 bits, except those of the named ONNX nodes.
void narrowStorage(Graph& graph, DType dtype, const std::vector<std::string>& keptInFp32);

}  // namespace kiln
