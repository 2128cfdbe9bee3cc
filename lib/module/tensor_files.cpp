#include "lib/module/tensor_files.h"

#include <algorithm>
#include <deque>

#include "lib/module/npy.h"
#include "lib/module/zip.h"
#include "lib/onnx/tensor_file.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/file_formats.h"
#include "lib/support/output_file.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view kMemberSuffix = ".npy";

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor result(dtype, tensor.shape());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    isFloat(dtype) ? result.setDouble(i, tensor.getDouble(i)) : result.setInt(i, tensor.getInt(i));
  }
  return result;
}

std::string_view bytesIn(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes()), static_cast<size_t>(tensor.byteSize())};
}

Tensor widened(const Tensor& tensor) { return converted(tensor, numpyTypeFor(tensor.dtype())); }

/// An array that nobody asks for is not read, so it may be of any kind.
class Npz {
 public:
  explicit Npz(std::string_view bytes) : archive_(bytes), names_(archive_.names()) {
    for (std::string& name : names_) {
      if (name.ends_with(kMemberSuffix)) name.resize(name.size() - kMemberSuffix.size());
    }
  }

  std::vector<NamedTensor> arrays(const std::vector<std::string>& wanted) const {
    std::vector<NamedTensor> found;
    for (size_t i = 0; i < names_.size(); ++i) {
      if (wanted.empty() || std::ranges::count(wanted, names_[i]) > 0) found.push_back({names_[i], array(i)});
    }
    if (!found.empty()) return found;
    fail("it has no array '{}', only '{}'", join(wanted, "' or '"), join(names_, "', '"));
  }

  Tensor namedOrOnly(const std::string& name) const {
    return names_.size() == 1 ? array(0) : arrays({name})[0].tensor;
  }

 private:
  Tensor array(size_t i) const {
    return withContext(fmt::format("array '{}'", names_[i]), [&] { return parseNpy(archive_.read(i)); });
  }

  ZipReader archive_;
  std::vector<std::string> names_;
};

}  // namespace

Tensor readTensorFile(const std::string& path, const std::string& name) {
  const std::string bytes = readFile(path);
  if (bytes.starts_with(kNpyMagic)) return withContext(path, [&] { return parseNpy(bytes); });
  if (bytes.starts_with(kZipMagic)) return withContext(path, [&] { return Npz(bytes).namedOrOnly(name); });
  if (hasExtension(path, ".pb")) return readTensorProto(path);
  fail("{}: this is not a NumPy file; save it with numpy.save, or name an ONNX tensor .pb", path);
}

std::vector<NamedTensor> readNpz(const std::string& path, const std::vector<std::string>& names) {
  const std::string bytes = readFile(path);
  return withContext(path, [&] { return Npz(bytes).arrays(names); });
}

void writeNpy(const std::string& path, const Tensor& tensor) {
  const Tensor wide = widened(tensor);
  AtomicFile file(path);
  file.write(npyHeader(wide));
  file.write(bytesIn(wide));
  file.commit();
}

void writeNpz(const std::string& path, const std::vector<NamedTensor>& tensors) {
  std::deque<std::pair<std::string, Tensor>> arrays;
  std::vector<ZipMember> members;
  for (const auto& [name, tensor] : tensors) {
    const Tensor wide = widened(tensor);
    const std::string& header = arrays.emplace_back(npyHeader(wide), wide).first;
    members.push_back({name + std::string(kMemberSuffix), {header, bytesIn(wide)}});
  }
  writeZip(path, members);
}

Tensor narrowedTo(DType dtype, const Tensor& tensor) {
  return tensor.dtype() == numpyTypeFor(dtype) ? converted(tensor, dtype) : tensor;
}

}  // namespace kiln
