// The volume is swept along the axis that is the most windows long, which only a run can tell. Each output's
// scores are summed in a slab that is one window deep along that axis, and as large as the volume along the
// others:
//
//   for each row: a sample, and a position along the swept axis
//     for each window of the row, and each way to mirror it
//       for each network: add its weighted scores to the slab
//     hand the part of the slab that no later row reaches to the sink
//     shift the rest to the slab's start
//
// Every change to a slab and to an output is an `overlay`, which the plan does in place.
#include "passes/graph/windows/sweep.h"

#include <algorithm>
#include <unordered_map>

#include "lib/graph/ops.h"
#include "passes/graph/windows/window_rules.h"

namespace kiln {
namespace {

using namespace ops;

/// Has the loop that made these results count its trips in a run's progress.
Vals watched(Vals results) {
  results[0]->producer->marks.reportsProgress = true;
  return results;
}

/// Each element moved `distances` towards the start, with zeros behind. Only one distance is not zero. It
/// goes in small pieces, since each is held twice: parts of a channel, cut across an axis that does not move.
Val shifted(Val slab, const Exprs& distances, Expr isNeeded) {
  constexpr int kParts = 8;
  const Expr movesFirst = distances[0] > 0;
  const Expr count = select(isNeeded, slab.dim(1) * kParts, 0);
  return Trip::repeat(slab.builder(), "piece", count, {slab}, [&](Trip& piece) {
    Exprs starts = withDim(Exprs(slab.rank(), 0), 1, piece.number / kParts);
    Shape size = withDim(slab.shape(), 1, 1);
    for (const int axis : {2, 3}) {
      const Expr isCut = axis == 2 ? !movesFirst : movesFirst;
      const Expr length = abbreviated(select(isCut, ceilDiv(slab.dim(axis), kParts), slab.dim(axis)));
      starts[axis] = abbreviated(select(isCut, min(piece.number % kParts * length, slab.dim(axis)), 0));
      size[axis] = abbreviated(max(min(length, slab.dim(axis) - starts[axis]), 0));
    }
    Exprs before = atSpatial(distances);
    std::ranges::transform(before, before.begin(), std::negate());
    const Val part = box(piece.carried[0], starts, size), zero = piece.g.scalar(slab.dtype(), 0);
    return Vals{overlay(piece.carried[0], copy(pad(part, zero, before, atSpatial(distances))), starts)};
  })[0];
}

/// One spatial axis of the volume.
struct Axis {
  Expr window, extent;
  Expr padded, lead;  ///< An axis that is shorter than the window is padded, by `lead` before it.
  WindowPositions positions;
  Expr isSwept = true;
};

/// An axis as one output has it, which may be coarser or finer. Positions round as in MONAI.
struct OutputAxis {
  const Axis& input;
  Expr window;

  Expr scaled(Expr position) const { return position * window / input.window; }
  Expr lead() const { return window == input.window ? input.lead : nearest(input.lead); }
  Expr extent() const {
    if (window == input.window) return input.extent;
    return select(input.extent < input.window, max(nearest(input.lead + input.extent) - lead(), 0),
                  scaled(input.extent));
  }

 private:
  Expr nearest(Expr position) const { return roundedQuotient(position * window, input.window); }
};

/// One of the networks' outputs, and where its state lies among the values that the loops carry.
struct Output {
  const Value& scores;
  const ScoreSink& sink;
  std::vector<OutputAxis> axes;
  std::optional<Tensor> blending;
  size_t sums = 0;  ///< The slab of weights follows, if there is one.

  DType sumType() const { return computeType(scores.dtype()); }
  size_t slabCount() const { return sink.needsWeights() ? 2 : 1; }
  /// How far the current row's windows lie from the start of the slab.
  Expr margin(const OutputAxis& axis) const { return select(axis.input.isSwept, sink.lookBack(), 0); }

  Exprs eachAxis(const std::function<Expr(const OutputAxis&, size_t)>& valueOf) const {
    Exprs values;
    for (const OutputAxis& axis : axes) values.push_back(abbreviated(valueOf(axis, values.size())));
    return values;
  }
};

class Sweep {
 public:
  Sweep(const std::vector<Graph>& networks, const Vals& inputs, const ScoreSinks& sinks,
        const WindowOptions& options)
      : networks_(networks),
        inputs_(inputs),
        options_(options),
        window_(spatialOf(leadingInput(networks[0]).shape())) {
    const Val volume = std::ranges::max(inputs, {}, &Val::rank);
    batch_ = volume.dim(0);
    for (const Expr window : window_) {
      const Expr extent = volume.dim(kLeadingAxes + std::ssize(axes_)), padded = max(extent, window);
      axes_.push_back(
          {window, extent, padded, (padded - extent) / 2, placeWindows(padded, window.value(), options)});
    }
    chooseSweptAxis();
    describeOutputs(sinks);
  }

  Vals build() const {
    GraphBuilder& g = inputs_[0].builder();
    Vals slabs, outputs;
    for (const Output& output : outputs_) {
      const Expr classes = output.scores.shape()[1];
      const Shape slab = output.eachAxis([&](const OutputAxis& axis, size_t) {
        return select(axis.input.isSwept, axis.window + output.sink.lookBack(),
                      axis.scaled(axis.input.padded));
      });
      slabs.push_back(zeros(g, "sums", output.sumType(), joined({1, classes}, slab)));
      if (output.sink.needsWeights())
        slabs.push_back(zeros(g, "weights", output.sumType(), joined({1, 1}, slab)));
      const Shape extents = output.eachAxis([](const OutputAxis& axis, size_t) { return axis.extent(); });
      outputs.push_back(
          output.sink.emptyOutput(g, {output.scores.dtype(), joined({batch_, classes}, extents)}));
    }
    const Vals state = watched(Trip::repeat(g, "row", batch_ * rowsOfSample_, joined(slabs, outputs),
                                            [&](Trip& row) { return sweepRow(row); }));
    return {state.begin() + std::ssize(slabs), state.end()};
  }

 private:
  Exprs eachAxis(const std::function<Expr(const Axis&)>& valueOf) const {
    Exprs values;
    for (const Axis& axis : axes_) values.push_back(abbreviated(valueOf(axis)));
    return values;
  }

  // Of two that are equally many windows long, the outer one.
  void chooseSweptAxis() {
    for (Axis& axis : axes_) {
      for (const Axis& other : axes_) {
        const Expr own = axis.padded * other.window, rival = other.padded * axis.window;
        axis.isSwept = axis.isSwept && (&other < &axis ? own > rival : own >= rival);
      }
      rowsOfSample_ = rowsOfSample_ * abbreviated(select(axis.isSwept, axis.positions.count, 1));
    }
  }

  void describeOutputs(const ScoreSinks& sinks) {
    std::vector<Ints> sizes;
    for (const Value* scores : networks_[0].results) sizes.push_back(toInts(spatialOf(scores->shape())));
    const std::vector<std::optional<Tensor>> blending = blendingWeights(toInts(window_), sizes, options_);
    size_t slabs = 0;
    for (size_t i = 0; i < sinks.size(); ++i) {
      Output output{*networks_[0].results[i], *sinks[i], {}, blending[i], slabs};
      for (const Axis& axis : axes_) output.axes.push_back({axis, sizes[i][output.axes.size()]});
      slabs += output.slabCount();
      outputs_.push_back(std::move(output));
    }
  }

  /// The row carries the slabs, and then the outputs.
  Vals sweepRow(Trip& row) const {
    const Expr sample = abbreviated(row.number / rowsOfSample_);
    const Expr position = abbreviated(row.number % rowsOfSample_);
    const Exprs origin =
        eachAxis([&](const Axis& axis) { return select(axis.isSwept, axis.positions.startOf(position), 0); });
    // Where the next row begins, or else the volume ends.
    const Exprs next = eachAxis([&](const Axis& axis) {
      return select(axis.isSwept && position + 1 < rowsOfSample_, axis.positions.startOf(position + 1),
                    axis.padded);
    });

    const auto firstOutput = row.carried.end() - std::ssize(outputs_);
    Vals slabs = addRow(row, {row.carried.begin(), firstOutput}, sample, origin);
    Vals written;
    for (const Output& output : outputs_) {
      FinishedScores scores{.sums = slabs[output.sums], .sample = sample};
      if (output.sink.needsWeights()) scores.weights = slabs[output.sums + 1];
      scores.begin =
          output.eachAxis([&](const OutputAxis& axis, size_t i) { return axis.scaled(origin[i]); });
      scores.end = output.eachAxis(
          [&](const OutputAxis& axis, size_t i) { return min(axis.scaled(next[i]), axis.extent()); });
      for (size_t i = 0; i < axes_.size(); ++i)
        scores.corner.push_back(scores.begin[i] -
                                abbreviated(output.axes[i].lead() + output.margin(output.axes[i])));
      written.push_back(output.sink.write(row, firstOutput[std::ssize(written)], scores));

      const Exprs advance = output.eachAxis([&](const OutputAxis& axis, size_t i) {
        return select(axis.input.isSwept, axis.scaled(next[i]) - scores.begin[i], 0);
      });
      for (size_t i = output.sums; i < output.sums + output.slabCount(); ++i)
        slabs[i] = shifted(slabs[i], advance, row.number + 1 < batch_ * rowsOfSample_);
    }
    return joined(slabs, written);
  }

  Vals addRow(Trip& row, const Vals& slabs, Expr sample, const Exprs& origin) const {
    const Shape counts =
        joined(eachAxis([](const Axis& axis) { return select(axis.isSwept, 1, axis.positions.count); }),
               Shape(options_.mirroredAxes.size(), 2));
    return watched(Trip::repeat(row.g, "window", product(counts), slabs, [&](Trip& window) {
      Exprs index = unflatten(window.number, counts), inRow, inVolume;
      std::ranges::transform(index, index.begin(), abbreviated);
      for (size_t i = 0; i < axes_.size(); ++i) {
        inRow.push_back(abbreviated(axes_[i].positions.startOf(index[i])));
        inVolume.push_back(origin[i] + inRow[i] - axes_[i].lead);
      }
      const Exprs isMirrored(index.begin() + std::ssize(axes_), index.end());
      Vals arguments;
      for (const auto& param : networks_[0].params) {
        Val x = window(row(inputs_[arguments.size()]));
        if (x.rank() > 0 && x.dim(0) != param->shape()[0]) x = sliceAxis(x, 0, sample, 1);
        arguments.push_back(
            isWindowed(*param, networks_[0]) ? copy(mirrored(cutWindow(x, inVolume), isMirrored)) : x);
      }
      return addWindow(window.carried, arguments, inRow, isMirrored);
    }));
  }

  Val cutWindow(Val sample, const Exprs& starts) const {
    GraphBuilder& g = sample.builder();
    if (options_.padding == WindowOptions::Padding::Constant) {
      Exprs before, after;
      for (size_t i = 0; i < axes_.size(); ++i) {
        before.push_back(-starts[i]);
        after.push_back(starts[i] + axes_[i].window - axes_[i].extent);
      }
      return pad(sample, g.scalar(sample.dtype(), options_.paddingValue), atSpatial(before),
                 atSpatial(after));
    }
    Vals indices;
    for (int64_t i = 0; i < std::ssize(axes_); ++i) {
      const Val position = g.iota(withDim(Shape(window_.size(), 1), i, window_[i]), i) + g.dim(starts[i]);
      indices.push_back(paddedFrom(position, axes_[i].extent, options_.padding));
    }
    return gather(sample, indices, joined(Ints{0, 1}, Ints(axes_.size(), kIndexed)),
                  joined({1, sample.dim(1)}, window_));
  }

  /// `isMirrored` is 0 or 1 for each of the mirrored axes.
  Val mirrored(Val x, const Exprs& isMirrored) const {
    Exprs starts(x.rank(), 0), steps(x.rank(), 1);
    for (size_t i = 0; i < isMirrored.size(); ++i) {
      const int64_t axis = kLeadingAxes + options_.mirroredAxes[i];
      starts[axis] = isMirrored[i] * (x.dim(axis) - 1);
      steps[axis] = 1 - 2 * isMirrored[i];
    }
    return slice(x, starts, steps, x.shape());
  }

  Vals addWindow(Vals slabs, const Vals& arguments, const Exprs& inRow, const Exprs& isMirrored) const {
    GraphBuilder& g = arguments[0].builder();
    Vals weights;
    for (const Output& output : outputs_) {
      weights.push_back(output.blending ? cast(g.constant(*output.blending), output.sumType())
                                        : g.scalar(output.sumType(), 1));
    }
    const auto addTo = [&](Val& slab, const Output& output, Val term) {
      const Exprs starts = atSpatial(output.eachAxis(
          [&](const OutputAxis& axis, size_t i) { return axis.scaled(inRow[i]) + output.margin(axis); }));
      slab = overlay(slab, box(slab, starts, withDim(output.scores.shape(), 1, slab.dim(1))) + term, starts);
    };
    for (const Graph& network : networks_) {
      const Vals scores = call(network, arguments);
      for (size_t i = 0; i < outputs_.size(); ++i) {
        const Output& output = outputs_[i];
        addTo(slabs[output.sums], output,
              mirrored(cast(scores[i], output.sumType()), isMirrored) * weights[i]);
      }
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (outputs_[i].sink.needsWeights())
        addTo(slabs[outputs_[i].sums + 1], outputs_[i], weights[i] * static_cast<double>(networks_.size()));
    }
    return slabs;
  }

  const std::vector<Graph>& networks_;
  const Vals& inputs_;
  const WindowOptions& options_;
  const Shape window_;
  std::vector<Axis> axes_;
  std::vector<Output> outputs_;
  Expr batch_, rowsOfSample_ = 1;
};

}  // namespace

const Value& leadingInput(const Graph& network) {
  return **std::ranges::max_element(network.params, {}, &Value::rank);
}

bool isWindowed(const Value& input, const Graph& network) {
  const Value& first = leadingInput(network);
  return input.rank() == first.rank() && spatialOf(input.shape()) == spatialOf(first.shape());
}

Vals call(const Graph& network, const Vals& inputs) {
  GraphBuilder& g = inputs[0].builder();
  std::unordered_map<const Value*, Value*> twins;
  for (size_t i = 0; i < inputs.size(); ++i) twins[network.params[i].get()] = inputs[i].value();
  for (const auto& node : network.nodes) {
    Values operands;
    for (const Value* value : node->inputs) operands.push_back(twins.at(value));
    const Node& added = *g.graph().nodes.emplace_back(clone(*node, operands));
    for (int i = 0; i < std::ssize(node->outputs); ++i) twins[node->output(i)] = added.output(i);
  }
  Vals results;
  for (const Value* result : network.results) results.push_back(g.wrap(twins.at(result)));
  return results;
}

Val FinishedScores::between(Val slab, const Exprs& from, const Exprs& to) const {
  Exprs starts;
  Shape size = {1, slab.dim(1)};
  for (size_t i = 0; i < corner.size(); ++i) {
    starts.push_back(abbreviated(from[i] - corner[i]));
    size.push_back(abbreviated(max(to[i] - from[i], 0)));
  }
  return box(slab, atSpatial(starts), size);
}

Vals sweep(const std::vector<Graph>& networks, const Vals& inputs, const ScoreSinks& sinks,
           const WindowOptions& options) {
  return Sweep(networks, inputs, sinks, options).build();
}

}  // namespace kiln
