// From a scan to the volume that its network takes.
#pragma once

#include "passes/graph/windows/scan_grid.h"

namespace kiln {

/// Crops, normalises and resamples `scan`, which keeps its form: [channels, depth, height, width].
Val prepareScan(Val scan, const ScanGrid& grid, const ScanOptions& options);

}  // namespace kiln
