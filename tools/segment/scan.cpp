#include "tools/segment/scan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace kiln::segment {
namespace {

/// The farthest apart that the two put any corner of the grid.
double distanceBetween(const nifti_dmat44& a, const nifti_dmat44& b, const std::array<int64_t, 3>& size) {
  double farthest = 0;
  for (int row = 0; row < 3; ++row) {
    double distance = std::abs(a.m[row][3] - b.m[row][3]);
    for (int axis = 0; axis < 3; ++axis)
      distance += std::abs(a.m[row][axis] - b.m[row][axis]) * static_cast<double>(size[axis]);
    farthest = std::max(farthest, distance);
  }
  return farthest;
}

void requireSameGrid(const Geometry& own, const Geometry& first, const fs::path& firstFile) {
  constexpr double kTolerance = 0.1;  // Of a voxel, across the scan. Headers are often rounded.
  const auto refuse = [&](const std::string& difference) {
    fail("its grid differs from that of {}: {}; resample the channels to one grid", textOf(firstFile),
         difference);
  };
  if (own.size != first.size)
    refuse(fmt::format("it has {} voxels, not {}", fmt::join(own.size, "x"), fmt::join(first.size, "x")));
  for (int axis = 0; axis < 3; ++axis) {
    if (std::abs(own.spacing[axis] / first.spacing[axis] - 1) * static_cast<double>(own.size[axis]) >
        kTolerance)
      refuse(fmt::format("its spacing is {:g}, not {:g}", fmt::join(own.spacing, "x"),
                         fmt::join(first.spacing, "x")));
  }
  if (own.toWorld && first.toWorld &&
      distanceBetween(*own.toWorld, *first.toWorld, own.size) > kTolerance * std::ranges::min(first.spacing))
    refuse("it has another origin or direction");
}

/// For each of the file's axes, NIfTI's code for the direction in which it runs.
std::array<int, 3> directionsOf(const Geometry& geometry) {
  std::array<int, 3> directions{};
  if (geometry.toWorld)
    nifti_dmat44_to_orientation(*geometry.toWorld, directions.data(), &directions[1], &directions[2]);
  if (directions[0] == 0)
    fail("the model needs to know its orientation, and it has no usable qform or sform");
  return directions;
}

/// Lays the scan out so that each of the file's axes runs as `directions` says, if memory is taken for RAS.
void place(Scan& scan, const std::array<int, 3>& directions) {
  // The codes come in pairs, from NIFTI_L2R and NIFTI_R2L on. Depth is the last of those pairs.
  const auto axisOf = [&](int fileAxis) { return 2 - (directions[fileAxis] - NIFTI_L2R) / 2; };
  for (int i = 0; i < 3; ++i) {
    scan.shape[1 + axisOf(i)] = scan.geometry.size[i];
    scan.spacing[axisOf(i)] = scan.geometry.spacing[i];
  }
  const std::array<int64_t, 3> strides = {scan.shape[2] * scan.shape[3], scan.shape[3], 1};
  for (int i = 0; i < 3; ++i) {
    const bool isReversed = (directions[i] - NIFTI_L2R) % 2 == 1;
    scan.placement.strides[i] = isReversed ? -strides[axisOf(i)] : strides[axisOf(i)];
    if (isReversed) scan.placement.origin += (scan.geometry.size[i] - 1) * strides[axisOf(i)];
  }
}

}  // namespace

Scan readScan(const std::vector<fs::path>& files, const ScanFormat& format) {
  std::vector<NiftiFile> opened;
  int64_t channels = 0;
  for (const fs::path& file : files) {
    withFile(file, [&] {
      channels += opened.emplace_back(file, format.reader).channels();
      requireSameGrid(opened.back().geometry(), opened[0].geometry(), files[0]);
    });
  }

  Scan scan{.geometry = opened[0].geometry(), .shape = {channels}};
  withFile(files.back(), [&] {
    if (channels < format.channels) {
      fail("channel {0} is missing, as the model takes {1}; its file's name ends in _{0:04}.nii.gz", channels,
           format.channels);
    }
    if (channels > format.channels)
      fail("the scan has {} channels, and the model takes {}", channels, format.channels);
  });
  withFile(files[0], [&] {
    place(scan,
          format.turnsToRas ? directionsOf(scan.geometry) : std::array{NIFTI_L2R, NIFTI_P2A, NIFTI_I2S});
  });

  scan.values = std::make_unique_for_overwrite<float[]>(channels * scan.geometry.voxels());
  float* next = scan.values.get();
  for (size_t i = 0; i < files.size(); ++i) {
    withFile(files[i], [&] { opened[i].read(next, scan.placement); });
    next += opened[i].channels() * scan.geometry.voxels();
  }
  return scan;
}

}  // namespace kiln::segment
