// All the channels of one scan, as a module takes them.
#pragma once

#include <vector>

#include "tools/segment/nifti.h"

namespace kiln::segment {

/// How the scans that a network was trained on were read.
struct ScanFormat {
  int64_t channels = 1;
  Reader reader = Reader::Itk;
  bool turnsToRas = false;
};

struct Scan {
  Geometry geometry;  ///< Of the first file.
  Placement placement;
  std::array<int64_t, 4> shape{};   ///< Channels, depth, height and width.
  std::array<double, 3> spacing{};  ///< Along the last three.
  std::unique_ptr<float[]> values;
};

Scan readScan(const std::vector<fs::path>& files, const ScanFormat& format);

}  // namespace kiln::segment
