// Turns networks that take one window into a graph from a scan and its spacing to labels on its own grid.
#pragma once

#include "lib/graph/graph.h"
#include "passes/graph/windows/window_options.h"

namespace kiln {

Graph wrapScan(const std::vector<Graph>& networks, const ScanOptions& scan, const WindowOptions& options);

}  // namespace kiln
