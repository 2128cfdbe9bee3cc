// One NIfTI file. Axes are in the file's order, (x, y, z), in which x is contiguous.
#pragma once

#include <nifti2_io.h>

#include <array>
#include <optional>
#include <variant>

#include "tools/segment/streams.h"

namespace kiln::segment {

/// The package that read the scans in training. The two differ in units, and in which transform they prefer.
enum class Reader : uint8_t { Itk, Nibabel };

/// Where a file's voxels lie in memory, counted in voxels.
struct Placement {
  int64_t origin = 0;
  std::array<int64_t, 3> strides{};
};

struct Geometry {
  std::array<int64_t, 3> size{};
  std::array<double, 3> spacing{};  ///< As the reader reports it.
  double voxelMillilitres = 0;
  std::optional<nifti_dmat44> toWorld;
  /// A header for labels, with both of the file's transforms and none of its text.
  std::variant<nifti_1_header, nifti_2_header> header;

  int64_t voxels() const { return size[0] * size[1] * size[2]; }
};

class NiftiFile {
 public:
  /// Reads and checks the header.
  NiftiFile(const fs::path& path, Reader reader);

  const Geometry& geometry() const { return geometry_; }
  /// The product of the axes after the third.
  int64_t channels() const { return image_->nvox / geometry_.voxels(); }

  /// Writes the scaled values of each channel, one after another. NaN and infinity become zero.
  void read(float* values, const Placement& placement);

 private:
  template <typename Header>
  void readHeader(Header header, Reader reader);
  [[noreturn]] void failToRead() const;

  Stream stream_;
  std::unique_ptr<nifti_image, decltype(&nifti_image_free)> image_{nullptr, nifti_image_free};
  Geometry geometry_;
  int64_t dataOffset_ = 0;
};

/// `labels` are unsigned integers of 1, 2 or 4 bytes.
void writeLabels(NewFile& file, const Geometry& geometry, const std::byte* labels, int labelBytes,
                 const Placement& placement);

}  // namespace kiln::segment
