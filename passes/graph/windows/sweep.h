// Slides networks over a volume, and hands their blended scores on as each part is finished.
#pragma once

#include <memory>

#include "lib/graph/trip.h"
#include "passes/graph/windows/window_options.h"

namespace kiln {

/// The batch and the channels come before the spatial axes.
constexpr int kLeadingAxes = 2;

inline Shape spatialOf(const Shape& shape) { return {shape.begin() + kLeadingAxes, shape.end()}; }
inline Exprs atSpatial(const Exprs& spatial) { return joined({0, 0}, spatial); }

/// The first input of the highest rank. It is cut into windows, and so is any other of its spatial size.
const Value& leadingInput(const Graph& network);
bool isWindowed(const Value& input, const Graph& network);

/// Appends a copy of `network`, and returns its results.
Vals call(const Graph& network, const Vals& inputs);

/// A box of one output that no later window reaches. Positions are those of the output's spatial axes.
struct FinishedScores {
  Val sums;      ///< [1, classes, slab...]: the weighted scores.
  Val weights;   ///< [1, 1, slab...], if the sink needs them.
  Exprs corner;  ///< The position of the slab's first element.
  Expr sample;
  Exprs begin, end;

  /// The part of a slab between two positions.
  Val between(Val slab, const Exprs& from, const Exprs& to) const;
};

/// Makes one of the module's outputs from one of the network's.
class ScoreSink {
 public:
  virtual ~ScoreSink() = default;

  virtual bool needsWeights() const { return true; }
  /// How many finished positions before `FinishedScores::begin` the slab must still hold.
  virtual int64_t lookBack() const { return 0; }

  /// The output before anything is written. `scores` is [batch, classes, size...], which is never stored.
  virtual Val emptyOutput(GraphBuilder& g, const TensorType& scores) const = 0;
  /// Returns `output` with an overlay of what `scores` settle.
  virtual Val write(Trip& row, Val output, const FinishedScores& scores) const = 0;
};
using ScoreSinks = std::vector<std::unique_ptr<ScoreSink>>;

/// `inputs` has a value for each of the networks' inputs, and `sinks` one for each of their outputs.
Vals sweep(const std::vector<Graph>& networks, const Vals& inputs, const ScoreSinks& sinks,
           const WindowOptions& options);

}  // namespace kiln
