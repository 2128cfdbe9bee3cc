// The sizes that only a scan's values and its spacing can tell.
#pragma once

#include <array>

#include "lib/graph/builder.h"
#include "passes/graph/windows/scan_options.h"

namespace kiln {

constexpr int kScanAxes = 3;

struct ScanAxis {
  Expr extent;
  Expr cropStart, cropped;
  Expr resampled;
  /// Whether the slices across this axis count as thick, on each way.
  Expr isThickToNetwork, isThickToScan;
};
using ScanGrid = std::array<ScanAxis, kScanAxes>;

/// `scan` is [channels, depth, height, width], and `spacing` is F64 [3]. `target` is the network's spacing
/// along each of the scan's axes, or zero where it takes the scan's own.
ScanGrid measureScan(Val scan, Val spacing, const std::vector<double>& target, const ScanOptions& options);

}  // namespace kiln
