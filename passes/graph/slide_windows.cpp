// The volume is swept along the axis that is the most windows long, which only a run can tell. The logits are
// summed in a slab that is one window deep along that axis, and as large as the volume along the others:
//
//   for each row: a sample, and a position along the swept axis
//     for each window of the row, and each way to mirror it
//       for each network: add its weighted logits to the slab
//     write the part of the slab that no later row reaches to the output
//     shift the rest to the slab's start
//
// Every change to the slab and to the output is an `overlay`, which the plan does in place.
#include "passes/graph/slide_windows.h"

#include <algorithm>
#include <unordered_map>

#include "lib/graph/ops.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/graph/window_rules.h"

namespace kiln {
namespace {

using namespace ops;

// The batch and the channels come before the spatial axes.
constexpr int kLeadingAxes = 2;

Shape spatialOf(const Shape& shape) { return {shape.begin() + kLeadingAxes, shape.end()}; }
Exprs atSpatial(const Exprs& spatial) { return joined({0, 0}, spatial); }
Val box(Val x, Exprs starts, Shape shape) {
  return slice(x, std::move(starts), Exprs(x.rank(), 1), std::move(shape));
}

std::string signatureOf(const Graph& network) {
  return fmt::format("{} to {}", toString(network.params[0]->type), toString(network.results[0]->type));
}

void requireOneOfEach(const Graph& network) {
  if (network.params.size() != 1) {
    fail("the model has {} inputs, and windows need one; fix any others with --const", network.params.size());
  }
  if (network.results.size() != 1) {
    fail("the model has {} outputs, and windows need one; export it without deep supervision",
         network.results.size());
  }
}

void checkNetwork(const Graph& network) {
  requireOneOfEach(network);
  const Value &input = *network.params[0], &logits = *network.results[0];
  const auto refuseInput = [&](std::string_view need) {
    fail("input '{}' is {}, but {}", input.name, toString(input.type), need);
  };
  if (input.rank() != 4 && input.rank() != 5)
    refuseInput("a window has a batch, channels, and two or three spatial axes");
  if (!isStatic(input.shape()) || input.shape()[0] != 1 || input.type.size() == 0) {
    refuseInput(fmt::format(
        "a window has a fixed size and a batch of 1; export it so, or give --input-shape {}=1x1x{}",
        input.name, input.rank() == 4 ? "512x512" : "128x128x128"));
  }
  if (logits.rank() != input.rank() || !logits.shape()[1].isConst() || !isFloat(logits.dtype()) ||
      withDim(logits.shape(), 1, input.shape()[1]) != input.shape()) {
    fail("the model maps {}, but windows need floating-point scores for each class at each input position",
         signatureOf(network));
  }
}

void checkOptions(const Graph& network, const WindowOptions& options) {
  if (options.overlap && !(*options.overlap >= 0 && *options.overlap < 1)) {
    fail(
        "--overlap {} is impossible: it is the share of a window that the next one covers, from 0 to below 1",
        *options.overlap);
  }
  const int axes = network.params[0]->rank() - kLeadingAxes;
  for (const int64_t axis : options.mirroredAxes) {
    if (axis < 0 || axis >= axes)
      fail("--mirror names axis {}, but the window's spatial axes are 0 to {}", axis, axes - 1);
    if (std::ranges::count(options.mirroredAxes, axis) > 1) fail("--mirror names axis {} twice", axis);
  }
  if (options.argmax && network.results[0]->shape()[1].value() < 2)
    fail("--argmax needs two classes or more, and the model maps {}; leave it out", signatureOf(network));
}

void checkMember(const Graph& member, const Graph& network) {
  requireOneOfEach(member);
  if (member.params[0]->type == network.params[0]->type &&
      member.results[0]->type == network.results[0]->type)
    return;
  fail("it maps {}, but the first model maps {}; the members of an ensemble must agree in shape and type",
       signatureOf(member), signatureOf(network));
}

Val call(const Graph& network, Val input) {
  GraphBuilder& g = input.builder();
  std::unordered_map<const Value*, Value*> twins = {{network.params[0].get(), input.value()}};
  for (const auto& node : network.nodes) {
    Values inputs;
    for (const Value* value : node->inputs) inputs.push_back(twins.at(value));
    const Node& added = *g.graph().nodes.emplace_back(clone(*node, inputs));
    for (int i = 0; i < std::ssize(node->outputs); ++i) twins[node->output(i)] = added.output(i);
  }
  return g.wrap(twins.at(network.results[0]));
}

/// A loop of `count` trips. `trip` gets its number, and the carried values followed by the captured ones.
Vals repeatedly(const std::string& name, Expr count, const Vals& carried, const Vals& captures,
                const std::function<Vals(Expr, Vals)>& trip) {
  Graph body;
  GraphBuilder g(body);
  Vals params;
  for (const Val& value : joined(carried, captures))
    params.push_back(g.param({value.dtype(), value.shape()}, value->name));
  const Expr iteration = makeSymbol(name, {0, count->range.max}, 0);
  for (const Val& result : trip(iteration, params)) body.results.push_back(result.value());
  return loop(carried[0].builder(), iteration, count, false, carried, captures, std::move(body));
}

/// Has the loop that made these results count its trips in a run's progress.
Vals watched(Vals results) {
  results[0]->producer->marks.reportsProgress = true {1};
  return results;
}

Val zeros(GraphBuilder& g, const std::string& name, DType dtype, Shape shape) {
  const Val result = broadcast(g.scalar(dtype, 0), std::move(shape));
  result->name = name;
  return result;
}

/// Each element moved `distances` towards the start, with zeros behind. Only one distance is not zero. It
/// goes in small pieces, since each is held twice: parts of a channel, cut across an axis that does not move.
Val shifted(Val slab, const Exprs& distances, Expr isNeeded) {
  constexpr int kParts = 8;
  const Expr movesFirst = distances[0] > 0;
  const Expr count = select(isNeeded, slab.dim(1) * kParts, 0);
  return repeatedly("piece", count, {slab}, {}, [&](Expr piece, Vals state) {
    Exprs starts = withDim(Exprs(slab.rank(), 0), 1, piece / kParts);
    Shape size = withDim(slab.shape(), 1, 1);
    for (const int axis : {2, 3}) {
      const Expr isCut = axis == 2 ? !movesFirst : movesFirst;
      const Expr length = abbreviated(select(isCut, ceilDiv(slab.dim(axis), kParts), slab.dim(axis)));
      starts[axis] = abbreviated(select(isCut, min(piece % kParts * length, slab.dim(axis)), 0));
      size[axis] = abbreviated(max(min(length, slab.dim(axis) - starts[axis]), 0));
    }
    Exprs before = atSpatial(distances);
    std::ranges::transform(before, before.begin(), std::negate());
    const Val zero = state[0].builder().scalar(slab.dtype(), 0);
    return Vals{overlay(state[0], copy(pad(box(state[0], starts, size), zero, before, atSpatial(distances))),
                        starts)};
  })[0];
}

class Sweep {
 public:
  Sweep(std::vector<const Graph*> networks, const WindowOptions& options)
      : networks_(std::move(networks)),
        options_(options),
        input_(*networks_[0]->params[0]),
        logits_(*networks_[0]->results[0]),
        window_(spatialOf(input_.shape())),
        weights_(blendingWeights(toInts(window_), options)),
        sumType_(computeType(logits_.dtype())),
        batch_(makeSymbol("batch", {1, kLongestVolumeAxis}, 1)) {
    constexpr std::array kNames = {"depth", "height", "width"};
    for (const Expr window : window_) {
      const char* name = kNames[kNames.size() - window_.size() + axes_.size()];
      const Expr extent = makeSymbol(name, {1, kLongestVolumeAxis}, 2 * window.value());
      const Expr padded = max(extent, window);
      axes_.push_back(
          {window, extent, padded, (padded - extent) / 2, placeWindows(padded, window.value(), options)});
    }
    chooseSweptAxis();
  }

  Graph build() const {
    Graph graph;
    GraphBuilder g(graph);
    const Shape extents = eachAxis([](const Axis& axis) { return axis.extent; });
    const Shape slab =
        eachAxis([](const Axis& axis) { return select(axis.isSwept, axis.window, axis.padded); });
    const Expr classes = logits_.shape()[1];
    const Val volume = g.param({input_.dtype(), joined({batch_, input_.shape()[1]}, extents)}, input_.name);
    Vals state = {zeros(g, "sums", sumType_, joined({1, classes}, slab))};
    if (options_.argmax) {
      // Dividing by the weights would not change which class is largest.
      state.push_back(zeros(g, "labels", labelType(), joined({batch_}, extents)));
    } else {
      state.push_back(zeros(g, "weights", sumType_, joined({1, 1}, slab)));
      state.push_back(zeros(g, "logits", logits_.dtype(), joined({batch_, classes}, extents)));
    }
    const auto trip = [&](Expr row, Vals values) { return sweepRow(row, std::move(values)); };
    graph.results = {
        watched(repeatedly("row", batch_ * rowsOfSample_, state, {volume}, trip)).back().value()};
    graph.results[0]->name = logits_.name;
    return graph;
  }

 private:
  struct Axis {
    Expr window, extent;
    Expr padded, lead;  ///< An axis that is shorter than the window gets zeros, `lead` of them before it.
    WindowPositions positions;
    Expr isSwept = true;
  };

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

  DType labelType() const {
    const int64_t largest = logits_.shape()[1].value() - 1;
    return largest <= UINT8_MAX ? DType::U8 : largest <= UINT16_MAX ? DType::U16 : DType::U32;
  }

  /// `values` are the slabs, the output and the volume.
  Vals sweepRow(Expr row, Vals values) const {
    const Expr sample = abbreviated(row / rowsOfSample_), position = abbreviated(row % rowsOfSample_);
    const Exprs origin =
        eachAxis([&](const Axis& axis) { return select(axis.isSwept, axis.positions.startOf(position), 0); });
    // Where the next row begins, or else the volume ends.
    const Exprs end = eachAxis([&](const Axis& axis) {
      return select(axis.isSwept && position + 1 < rowsOfSample_, axis.positions.startOf(position + 1),
                    axis.padded);
    });
    Exprs finished, advance;
    for (size_t i = 0; i < axes_.size(); ++i) {
      finished.push_back(abbreviated(max(min(end[i], axes_[i].extent) - origin[i], 0)));
      advance.push_back(abbreviated(select(axes_[i].isSwept, end[i] - origin[i], 0)));
    }

    Vals slabs = addRow({values.begin(), values.end() - 2}, values.back(), sample, origin);
    const Val output = withFinished(values.end()[-2], slabs, sample, origin, finished);
    for (Val& slab : slabs) slab = shifted(slab, advance, row + 1 < batch_ * rowsOfSample_);
    return joined(slabs, {output});
  }

  Vals addRow(const Vals& slabs, Val volume, Expr sample, const Exprs& origin) const {
    const Shape counts =
        joined(eachAxis([](const Axis& axis) { return select(axis.isSwept, 1, axis.positions.count); }),
               Shape(options_.mirroredAxes.size(), 2));
    return watched(repeatedly("window", product(counts), slabs, {volume}, [&](Expr number, Vals values) {
      Exprs index = unflatten(number, counts), inSlab, inVolume;
      std::ranges::transform(index, index.begin(), abbreviated);
      for (size_t i = 0; i < axes_.size(); ++i) {
        inSlab.push_back(abbreviated(axes_[i].positions.startOf(index[i])));
        inVolume.push_back(origin[i] + inSlab[i] - axes_[i].lead);
      }
      const Exprs isMirrored(index.begin() + std::ssize(axes_), index.end());
      const Val window =
          copy(mirrored(cutWindow(sliceAxis(values.back(), 0, sample, 1), inVolume), isMirrored));
      values.pop_back();
      return addWindow(std::move(values), window, atSpatial(inSlab), isMirrored);
    }));
  }

  /// Zeros stand for what lies outside.
  Val cutWindow(Val sample, const Exprs& starts) const {
    Exprs before, after;
    for (size_t i = 0; i < axes_.size(); ++i) {
      before.push_back(-starts[i]);
      after.push_back(starts[i] + axes_[i].window - axes_[i].extent);
    }
    return pad(sample, sample.builder().scalar(sample.dtype(), 0), atSpatial(before), atSpatial(after));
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

  Vals addWindow(Vals slabs, Val window, const Exprs& starts, const Exprs& isMirrored) const {
    GraphBuilder& g = window.builder();
    const Val weight = weights_ ? cast(g.constant(*weights_), sumType_) : g.scalar(sumType_, 1);
    const auto addTo = [&](Val& slab, Val term) {
      slab = overlay(slab, box(slab, starts, joined({1, slab.dim(1)}, window_)) + term, starts);
    };
    for (const Graph* network : networks_)
      addTo(slabs[0], mirrored(cast(call(*network, window), sumType_), isMirrored) * weight);
    if (!options_.argmax) addTo(slabs[1], weight);
    return slabs;
  }

  Val withFinished(Val output, const Vals& slabs, Expr sample, const Exprs& origin, const Shape& size) const {
    const Exprs lead = atSpatial(eachAxis([](const Axis& axis) { return axis.lead; }));
    const auto cropped = [&](Val x) { return box(x, lead, joined({1, x.dim(1)}, size)); };
    if (!options_.argmax) {
      const Val mean = cropped(slabs[0]) / (cropped(slabs[1]) * static_cast<double>(networks_.size()));
      mean->producer->marks.isContinuous = true;  // A weighted mean, however small the weights are.
      return overlay(output, cast(mean, output.dtype()), joined({sample, 0}, origin));
    }
    // Of the whole slab, which unlike a box of it lies in one piece.
    const Val labels = copy(cast(argReduce(slabs[0], 1, Reducer::Max, false), output.dtype()));
    return overlay(output, reshape(cropped(labels), joined({1}, size)), joined({sample}, origin));
  }

  const std::vector<const Graph*> networks_;
  const WindowOptions& options_;
  const Value &input_, &logits_;
  const Shape window_;
  const std::optional<Tensor> weights_;
  const DType sumType_;
  const Expr batch_;
  std::vector<Axis> axes_;
  Expr rowsOfSample_ = 1;
};

}  // namespace

void slideWindows(Graph& network, const std::vector<Graph>& others, const WindowOptions& options) {
  withContext("--window", [&] { checkNetwork(network); });
  checkOptions(network, options);
  std::vector<const Graph*> networks = {&network};
  for (size_t i = 0; i < others.size(); ++i) {
    withContext("--ensemble " + options.ensemble[i], [&] { checkMember(others[i], network); });
    networks.push_back(&others[i]);
  }
  network = Sweep(std::move(networks), options).build();
}

}  // namespace kiln
