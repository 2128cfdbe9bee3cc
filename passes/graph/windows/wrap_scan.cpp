// The volume keeps the scan's order of axes throughout. It is each window that is transposed for the network,
// which costs nothing, since the window is copied out of the volume anyway.
#include "passes/graph/windows/wrap_scan.h"

#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/support/error.h"
#include "passes/graph/windows/prepare_scan.h"
#include "passes/graph/windows/sinks.h"
#include "passes/graph/windows/window_rules.h"

namespace kiln {
namespace {

using namespace ops;

void checkNetwork(const Graph& network, const ScanOptions& scan) {
  if (network.params.size() != 1 || network.results.size() != 1) {
    fail(
        "the model has {} inputs and {} outputs, but a scan's needs one of each; fix other inputs with "
        "--const, "
        "and export it without deep supervision",
        network.params.size(), network.results.size());
  }
  const Shape &window = network.params[0]->shape(), &scores = network.results[0]->shape();
  if (spatialOf(scores) != spatialOf(window))
    fail("the model maps {} to {}, but labels need a score at each position", toString(window),
         toString(scores));
  if (window[1] != std::ssize(scan.channels))
    fail("\"channels\" lists {}, but the model takes {}", scan.channels.size(), toString(window[1]));
  if (!scan.spacing.empty() && scan.spacing.size() != spatialOf(window).size())
    fail("\"spacing\" has {} axes, but the model's window has {}", scan.spacing.size(),
         spatialOf(window).size());
  if (!scan.regions.empty() && scores[1] != std::ssize(scan.regions))
    fail("\"regions\" lists {}, but the model scores {}", scan.regions.size(), toString(scores[1]));
  if (scan.regions.empty() && scores[1] == 1)
    fail("the model has one score, and no other to compare it with; give \"regions\": [1]");
}

/// The network on F32 windows in the scan's order of axes. One of two axes gets windows of one slice.
Graph inScanOrder(const Graph& network, const Ints& transposition) {
  Ints order = {0, 1};
  for (const int64_t axis : transposition) order.push_back(kLeadingAxes + axis);
  const auto inThreeAxes = [](Shape shape) {
    if (spatialOf(shape).size() < kScanAxes) shape.insert(shape.begin() + kLeadingAxes, 1);
    return shape;
  };
  const Value& input = *network.params[0];
  Graph graph;
  GraphBuilder g(graph);
  const Val window =
      g.param({DType::F32, permuted(inThreeAxes(input.shape()), inversePermutation(order))}, input.name);
  const Val scores =
      call(network, {cast(reshape(transpose(window, order), input.shape()), input.dtype())})[0];
  graph.results = {
      transpose(reshape(scores, inThreeAxes(scores.shape())), inversePermutation(order)).value()};
  return graph;
}

}  // namespace

Graph wrapScan(const std::vector<Graph>& networks, const ScanOptions& scan, const WindowOptions& options) {
  withContext("--scan", [&] { checkNetwork(networks[0], scan); });
  // The scan's axis for each of the window's.
  const Ints axes(scan.transpose.end() - std::ssize(spatialOf(networks[0].params[0]->shape())),
                  scan.transpose.end());
  std::vector<double> target(kScanAxes, 0);
  for (size_t i = 0; i < scan.spacing.size(); ++i) target[axes[i]] = scan.spacing[i];
  WindowOptions turned = options;
  for (int64_t& axis : turned.mirroredAxes) axis = axes[axis];
  std::vector<Graph> members;
  for (const Graph& network : networks) members.push_back(inScanOrder(network, scan.transpose));

  Graph graph;
  GraphBuilder g(graph);
  const Shape& window = members[0].params[0]->shape();
  const Val values = g.param({DType::F32, joined({window[1]}, volumeExtents(spatialOf(window)))}, "scan");
  const Val spacing = g.param({DType::F64, {kScanAxes}}, "spacing");
  const ScanGrid grid = measureScan(values, spacing, target, scan);
  const Val volume = prepareScan(values, grid, scan);
  ScoreSinks sinks;
  sinks.push_back(scanLabels(g, grid, scan));
  graph.results = {sweep(members, {reshape(volume, joined({1}, volume.shape()))}, sinks, turned)[0].value()};
  graph.results[0]->name = "labels";
  return graph;
}

}  // namespace kiln
