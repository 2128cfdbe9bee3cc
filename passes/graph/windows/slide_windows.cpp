#include "passes/graph/windows/slide_windows.h"

#include <algorithm>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/graph/windows/sinks.h"
#include "passes/graph/windows/window_rules.h"
#include "passes/graph/windows/wrap_scan.h"

namespace kiln {
namespace {

std::string signatureOf(const Graph& network) {
  const auto typeOf = [](const auto& value) { return toString(value->type); };
  return fmt::format("{} to {}", join(network.params, ", ", typeOf), join(network.results, ", ", typeOf));
}

void checkNetwork(const Graph& network) {
  if (network.params.empty()) fail("the model has no input to cut into windows");
  const Value& leading = leadingInput(network);
  if (leading.rank() != 4 && leading.rank() != 5) {
    fail("input '{}' is {}, but a window has a batch, channels, and two or three spatial axes", leading.name,
         toString(leading.type));
  }
  for (const auto& input : network.params) {
    const bool isCut = isWindowed(*input, network);
    if (isStatic(input->shape()) && (!isCut || (input->shape()[0] == 1 && input->type.size() != 0))) continue;
    fail(
        "input '{0}' is {1}, but a window has a fixed size and a batch of 1; export it so, or give "
        "--input-shape {0}=1x{2}",
        input->name, toString(input->type),
        !isCut               ? "16"
        : input->rank() == 4 ? "1x512x512"
                             : "1x128x128x128");
  }
  for (const Value* scores : network.results) {
    if (scores->rank() == leading.rank() && isStatic(scores->shape()) && scores->shape()[0] == 1 &&
        scores->type.size() != 0 && isFloat(scores->dtype()))
      continue;
    fail(
        "the model maps {}, but each output must be floating-point scores, with a batch, classes, and the "
        "window's spatial axes",
        signatureOf(network));
  }
}

void checkOptions(const Graph& network, const WindowOptions& options) {
  if (options.overlap && !(*options.overlap >= 0 && *options.overlap < 1)) {
    fail(
        "--overlap {} is impossible: it is the share of a window that the next one covers, from 0 to below 1",
        *options.overlap);
  }
  const int axes = leadingInput(network).rank() - kLeadingAxes;
  for (const int64_t axis : options.mirroredAxes) {
    if (axis < 0 || axis >= axes)
      fail("--mirror names axis {}, but the window's spatial axes are 0 to {}", axis, axes - 1);
    if (std::ranges::count(options.mirroredAxes, axis) > 1) fail("--mirror names axis {} twice", axis);
  }
  const auto hasOneClass = [](const Value* scores) { return scores->shape()[1] == 1; };
  if (options.argmax && std::ranges::any_of(network.results, hasOneClass))
    fail("--argmax needs two classes or more, and the model maps {}; leave it out", signatureOf(network));
  if (options.paddingValue != 0 && options.padding != WindowOptions::Padding::Constant)
    fail("--padding-value applies only to --padding constant; leave one of them out");
}

void checkMember(const Graph& member, const Graph& network) {
  if (signatureOf(member) == signatureOf(network)) return;
  fail("it maps {}, but the first model maps {}; the members of an ensemble must agree in shape and type",
       signatureOf(member), signatureOf(network));
}

/// The inputs keep their names. One that is not cut into windows gets a batch if its first axis is 1.
Graph wrapVolume(const std::vector<Graph>& networks, const WindowOptions& options) {
  const Graph& network = networks[0];
  const Expr batch = makeSymbol("batch", {1, kLongestVolumeAxis}, 1);
  const Shape extents = volumeExtents(spatialOf(leadingInput(network).shape()));
  Graph graph;
  GraphBuilder g(graph);
  Vals inputs;
  for (const auto& input : network.params) {
    Shape shape = isWindowed(*input, network) ? joined({1, input->shape()[1]}, extents) : input->shape();
    if (!shape.empty() && shape[0] == 1) shape[0] = batch;
    inputs.push_back(g.param({input->dtype(), shape}, input->name));
  }
  ScoreSinks sinks;
  while (sinks.size() < network.results.size())
    sinks.push_back(options.argmax ? largestClasses() : meanScores());
  for (const Val& output : sweep(networks, inputs, sinks, options)) {
    output->name = network.results[graph.results.size()]->name;
    graph.results.push_back(output.value());
  }
  return graph;
}

}  // namespace

void slideWindows(Graph& network, std::vector<Graph> others, const WindowOptions& options) {
  withContext("--window", [&] { checkNetwork(network); });
  checkOptions(network, options);
  for (size_t i = 0; i < others.size(); ++i)
    withContext("--ensemble " + options.ensemble[i], [&] { checkMember(others[i], network); });
  std::vector<Graph> networks = std::move(others);
  networks.insert(networks.begin(), std::move(network));
  network = options.scan ? wrapScan(networks, *options.scan, options) : wrapVolume(networks, options);
}

}  // namespace kiln
