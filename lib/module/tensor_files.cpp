#include "lib/module/tensor_files.h"

#include <algorithm>

#include "lib/module/npy.h"
#include "lib/module/zip.h"
#include "lib/onnx/tensor_file.h"
#include "lib/support/error.h"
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

std::vector<NamedTensor> parseNpz(std::string_view archive) {
  std::vector<NamedTensor> tensors;
  for (auto& [name, bytes] : parseZip(archive)) {
    if (name.ends_with(kMemberSuffix)) name.resize(name.size() - kMemberSuffix.size());
    const std::string_view member = bytes;
    tensors.push_back({name, withContext(fmt::format("array '{}'", name), [&] { return parseNpy(member); })});
  }
  return tensors;
}

Tensor choose(const std::vector<NamedTensor>& tensors, const std::string& name) {
  if (tensors.size() == 1) return tensors[0].tensor;
  const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
  if (found != tensors.end()) return found->tensor;
  fail("it has no array '{}', only {}", name,
       join(tensors, ", ", [](const NamedTensor& t) { return "'" + t.name + "'"; }));
}

}  // namespace

Tensor readTensorFile(const std::string& path, const std::string& name) {
  const std::string bytes = readFile(path);
  if (bytes.starts_with(kNpyMagic)) return withContext(path, [&] { return parseNpy(bytes); });
  if (bytes.starts_with(kZipMagic)) return withContext(path, [&] { return choose(parseNpz(bytes), name); });
  if (path.ends_with(".pb")) return readTensorProto(path);
  fail("{}: this is not a NumPy file; save it with numpy.save, or name an ONNX tensor .pb", path);
}

std::vector<NamedTensor> readNpz(const std::string& path) {
  const std::string bytes = readFile(path);
  return withContext(path, [&] { return parseNpz(bytes); });
}

void writeNpz(const std::string& path, const std::vector<NamedTensor>& tensors) {
  ZipWriter archive(path);
  for (const auto& [name, tensor] : tensors) {
    const Tensor wide = converted(tensor, numpyTypeFor(tensor.dtype()));
    archive.add(name + std::string(kMemberSuffix), npyHeader(wide),
                {reinterpret_cast<const char*>(wide.bytes()), static_cast<size_t>(wide.byteSize())});
  }
  archive.commit();
}

Tensor narrowedTo(DType dtype, const Tensor& tensor) {
  return tensor.dtype() == numpyTypeFor(dtype) ? converted(tensor, dtype) : tensor;
}

}  // namespace kiln
