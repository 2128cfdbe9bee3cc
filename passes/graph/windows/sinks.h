// What a module makes of the blended scores.
#pragma once

#include "passes/graph/windows/scan_grid.h"
#include "passes/graph/windows/sweep.h"

namespace kiln {

/// The weighted means, [batch, classes, size...].
std::unique_ptr<ScoreSink> meanScores();

/// The class with the largest score, [batch, size...].
std::unique_ptr<ScoreSink> largestClasses();

/// Labels on the grid of the scan that `grid` describes, [depth, height, width].
std::unique_ptr<ScoreSink> scanLabels(GraphBuilder& g, const ScanGrid& grid, const ScanOptions& options);

}  // namespace kiln
