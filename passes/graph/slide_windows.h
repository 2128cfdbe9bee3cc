// Turns a network that takes one window into a graph that takes a whole image or volume.
#pragma once

#include "lib/graph/graph.h"
#include "passes/graph/window_options.h"

namespace kiln {

/// `others` are the graphs of `options.ensemble`. Each network maps [1, channels, window...] to
/// [1, classes, window...].
void slideWindows(Graph& network, const std::vector<Graph>& others, const WindowOptions& options);

}  // namespace kiln
