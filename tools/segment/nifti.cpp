#include "tools/segment/nifti.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

constexpr int kExtensionFlagBytes = 4;

/// Calls `action` with a value of the type that a NIfTI code names.
template <typename Action>
void withVoxelType(int code, Action&& action) {
  switch (code) {
    case DT_INT8: return action(int8_t());
    case DT_UINT8: return action(uint8_t());
    case DT_INT16: return action(int16_t());
    case DT_UINT16: return action(uint16_t());
    case DT_INT32: return action(int32_t());
    case DT_UINT32: return action(uint32_t());
    case DT_INT64: return action(int64_t());
    case DT_UINT64: return action(uint64_t());
    case DT_FLOAT32: return action(float());
    case DT_FLOAT64: return action(double());
    default:
      fail("its voxels are of type {}; save each channel as integers or real numbers",
           nifti_datatype_string(code));
  }
}

double millimetresIn(int unit) {
  return unit == NIFTI_UNITS_METER ? 1e3 : unit == NIFTI_UNITS_MICRON ? 1e-3 : 1;
}

// The library would take a spacing of zero for 1, and a size of zero too.
template <typename Header>
void checkHeader(const Header& header) {
  if (header.magic[1] != '+') fail("it is the header of a pair of files; save the scan as one .nii.gz");
  if (header.dim[0] < 2 || header.dim[0] > 7)
    fail("its header gives {} axes, and a scan has 2 to 7", header.dim[0]);
  double bytes = sizeof(float);
  for (int axis = 1; axis <= header.dim[0]; ++axis) {
    if (header.dim[axis] < 1) fail("its header gives axis {} a size of {}", axis, header.dim[axis]);
    if (axis <= 3 && (header.pixdim[axis] == 0 || !std::isfinite(header.pixdim[axis])))
      fail("its spacing along axis {} is {}; set the voxels' real size in pixdim", axis, header.pixdim[axis]);
    bytes *= static_cast<double>(header.dim[axis]);
  }
  if (const auto memory = static_cast<double>(physicalMemoryBytes()); bytes > memory) {
    fail("its header claims a scan of {:.3g} GB, and this machine has {:.3g} GB of memory", bytes / 1e9,
         memory / 1e9);
  }
  withVoxelType(header.datatype, [](auto) {});
  if (!(header.vox_offset >= 0 && header.vox_offset <= 1 << 30))
    fail("its header puts the voxels at byte {}", header.vox_offset);
}

template <typename Header>
Header headerForLabels(const Header& scan) {
  Header labels{};
  labels.sizeof_hdr = sizeof(Header);
  std::ranges::copy(scan.magic, labels.magic);
  labels.vox_offset = sizeof(Header) + kExtensionFlagBytes;
  labels.scl_slope = 1;
  std::ranges::fill(labels.dim, 1);
  std::ranges::fill(labels.pixdim, 1);
  const int axes = std::min<int>(scan.dim[0], 3);
  std::copy_n(scan.dim, 1 + axes, labels.dim);
  labels.dim[0] = axes;
  std::copy_n(scan.pixdim, 4, labels.pixdim);
  labels.xyzt_units = XYZT_TO_SPACE(scan.xyzt_units);
  labels.qform_code = scan.qform_code, labels.sform_code = scan.sform_code;
  labels.quatern_b = scan.quatern_b, labels.quatern_c = scan.quatern_c, labels.quatern_d = scan.quatern_d;
  labels.qoffset_x = scan.qoffset_x, labels.qoffset_y = scan.qoffset_y, labels.qoffset_z = scan.qoffset_z;
  std::ranges::copy(scan.srow_x, labels.srow_x);
  std::ranges::copy(scan.srow_y, labels.srow_y);
  std::ranges::copy(scan.srow_z, labels.srow_z);
  return labels;
}

std::optional<nifti_dmat44> transformOf(const nifti_image& image, Reader reader) {
  const bool prefersSform =
      reader == Reader::Nibabel || image.sform_code == NIFTI_XFORM_SCANNER_ANAT || image.qform_code <= 0;
  if (image.sform_code > 0 && prefersSform) return image.sto_xyz;
  return image.qform_code > 0 ? std::optional(image.qto_xyz) : std::nullopt;
}

nifti_image* toImage(const nifti_1_header& header) { return nifti_convert_n1hdr2nim(header, nullptr); }
nifti_image* toImage(const nifti_2_header& header) { return nifti_convert_n2hdr2nim(header, nullptr); }

}  // namespace

NiftiFile::NiftiFile(const fs::path& path, Reader reader) : stream_(openToRead(path)) {
  nifti_set_debug_level(0);
  std::array<char, sizeof(nifti_2_header)> bytes{};
  const int count = gzread(stream_.get(), bytes.data(), bytes.size());
  if (count < static_cast<int>(sizeof(nifti_1_header))) failToRead();
  const int version = nifti_header_version(bytes.data(), bytes.size());
  const auto readAs = [&](auto header) {
    std::memcpy(&header, bytes.data(), sizeof(header));
    readHeader(header, reader);
  };
  if (version == 1) {
    readAs(nifti_1_header());
  } else if (version == 2) {
    readAs(nifti_2_header());
  } else {
    fail("it is not a NIfTI file; convert it to .nii.gz");
  }
}

template <typename Header>
void NiftiFile::readHeader(Header header, Reader reader) {
  const Header asStored = header;
  if (header.sizeof_hdr != sizeof(Header))
    swap_nifti_header(&header, std::is_same_v<Header, nifti_1_header> ? 1 : 2);
  checkHeader(header);
  image_.reset(toImage(asStored));
  if (!image_) fail("its header is damaged");
  dataOffset_ = std::max<int64_t>(header.vox_offset, sizeof(Header) + kExtensionFlagBytes);

  const double unit = millimetresIn(image_->xyz_units);
  geometry_ = {
      .voxelMillilitres = 1e-3, .toWorld = transformOf(*image_, reader), .header = headerForLabels(header)};
  for (int axis = 0; axis < 3; ++axis) {
    const bool isPresent = axis < header.dim[0];
    const double spacing = isPresent ? std::abs(header.pixdim[1 + axis]) : 1;
    geometry_.size[axis] = isPresent ? header.dim[1 + axis] : 1;
    geometry_.spacing[axis] = spacing * (reader == Reader::Itk ? unit : 1);
    geometry_.voxelMillilitres *= spacing * unit;
  }
  // nnU-Net takes an image for one very thick slice.
  if (header.dim[0] == 2) geometry_.spacing[2] = 999 * std::max(geometry_.spacing[0], geometry_.spacing[1]);
}

void NiftiFile::failToRead() const {
  int status = Z_OK;
  gzerror(stream_.get(), &status);
  if (status == Z_ERRNO) fail("cannot read it: {}", std::strerror(errno));
  fail("it is {}; copy or export it again", status == Z_DATA_ERROR ? "damaged" : "cut short");
}

void NiftiFile::read(float* values, const Placement& placement) {
  if (gzseek(stream_.get(), static_cast<z_off_t>(dataOffset_), SEEK_SET) < 0) failToRead();
  // A slope of zero stands for no scaling.
  const double slope = image_->scl_slope != 0 ? image_->scl_slope : 1;
  const double intercept = image_->scl_slope != 0 ? image_->scl_inter : 0;
  const int64_t width = geometry_.size[0], height = geometry_.size[1], depth = geometry_.size[2];
  znzptr file{.withz = 1, .zfptr = stream_.get()};
  withVoxelType(image_->datatype, [&]<typename Voxel>(Voxel) {
    std::vector<Voxel> row(width);
    const int64_t bytes = width * sizeof(Voxel);
    for (int64_t line = 0; line < channels() * depth * height; ++line) {
      if (nifti_read_buffer(&file, row.data(), bytes, image_.get()) != bytes) failToRead();
      float* to = values + line / height / depth * geometry_.voxels() + placement.origin +
                  line / height % depth * placement.strides[2] + line % height * placement.strides[1];
      for (int64_t x = 0; x < width; ++x)
        to[x * placement.strides[0]] = static_cast<float>(static_cast<double>(row[x]) * slope + intercept);
    }
  });
  // zlib compares its checksum only at the end.
  std::array<char, 4096> rest{};
  while (gzread(stream_.get(), rest.data(), rest.size()) > 0) continue;
  int status = Z_OK;
  gzerror(stream_.get(), &status);
  if (status != Z_OK) failToRead();
}

void writeLabels(NewFile& file, const Geometry& geometry, const std::byte* labels, int labelBytes,
                 const Placement& placement) {
  const int type = labelBytes == 1 ? DT_UINT8 : labelBytes == 2 ? DT_UINT16 : DT_UINT32;
  const auto writeHeader = [&](auto header) {
    header.datatype = static_cast<int16_t>(type);
    header.bitpix = static_cast<int16_t>(8 * labelBytes);
    file.write(&header, sizeof(header));
  };
  std::visit(writeHeader, geometry.header);
  file.write(std::array<char, kExtensionFlagBytes>{}.data(), kExtensionFlagBytes);

  const int64_t width = geometry.size[0], height = geometry.size[1];
  withVoxelType(type, [&]<typename Label>(Label) {
    std::vector<Label> row(width);
    for (int64_t line = 0; line < geometry.size[2] * height; ++line) {
      const Label* from = reinterpret_cast<const Label*>(labels) + placement.origin +
                          line / height * placement.strides[2] + line % height * placement.strides[1];
      for (int64_t x = 0; x < width; ++x) row[x] = from[x * placement.strides[0]];
      file.write(row.data(), width * sizeof(Label));
    }
  });
}

}  // namespace kiln::segment
