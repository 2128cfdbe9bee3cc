// Turns a network that takes one window into a graph that takes a whole image, volume or scan.
#pragma once

#include "lib/graph/graph.h"
#include "passes/graph/windows/window_options.h"

namespace kiln {

/// `others` are the graphs of `options.ensemble`. Each network maps [1, channels, window...] to
/// [1, classes, size...], and may have further inputs and outputs.
void slideWindows(Graph& network, std::vector<Graph> others, const WindowOptions& options);

}  // namespace kiln
