#include "lib/onnx/tensor_proto.h"

#include <charconv>
#include <cstring>

#include "lib/onnx/limits.h"
#include "lib/onnx/source.h"
#include "lib/onnx/tensor_file.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"

namespace kiln {
namespace frontend {
namespace {

int64_t parseCount(const onnx::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  int64_t value = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) {
    fail("the external data's {} is '{}', which is not a number of bytes", entry.key(), text);
  }
  return value;
}

Ints shapeOf(const google::protobuf::RepeatedField<int64_t>& dims) {
  if (dims.size() > kMaxRank) fail("it has rank {}, and Kiln's limit is {}", dims.size(), kMaxRank);
  return {dims.begin(), dims.end()};
}

// ONNX packs the types below a byte, lowest bits first. They are spread in place, from the end.
void normalizeBits(Tensor& tensor) {
  const std::span<uint8_t> bytes = tensor.as<uint8_t>();
  if (tensor.dtype() == DType::Bool) {
    for (uint8_t& byte : bytes) byte = byte != 0 ? 1 : 0;
  }
  const int bits = bitsOf(tensor.dtype());
  for (int64_t i = tensor.size() - 1; i >= 0 && bits < 8; --i) {
    bytes[i] = wrapTo(tensor.dtype(), bytes[i * bits / 8] >> (i * bits % 8));
  }
}

class Decoder {
 public:
  explicit Decoder(const onnx::TensorProto& proto)
      : proto_(proto), dtype_(dtypeOf(proto.data_type())), shape_(shapeOf(proto.dims())) {
    const int64_t count = elementCount(shape_);
    if (count > int64_t{1} << 56) fail("its shape [{}] is too large to be real", join(shape_, ", "));
    bytes_ = (count * bitsOf(dtype_) + 7) / 8;
  }

  Tensor read(const std::string& path) const {
    if (proto_.has_segment()) fail("it is split into segments, which Kiln does not read");
    if (const auto external = externalDataOf(proto_)) {
      const std::string file = external->checkedPathFor(path, bytes_);
      Tensor tensor(dtype_, shape_);
      readRange(file, external->offset, bytes_, tensor.bytes());
      return tensor;
    }
    if (!proto_.raw_data().empty()) return fromRaw(proto_.raw_data());
    switch (dtype_) {
      case DType::F32: return fromList(proto_.float_data());
      case DType::F64: return fromList(proto_.double_data());
      case DType::I64: return fromList(proto_.int64_data());
      case DType::U32:
      case DType::U64: return fromList(proto_.uint64_data());
      default: return fromList(proto_.int32_data());
    }
  }

 private:
  Tensor allocateFor(int64_t given) const {
    if (given != bytes_) {
      fail("it has {} bytes of data, but {}[{}] needs {}", given, nameOf(dtype_), join(shape_, ", "), bytes_);
    }
    return {dtype_, shape_};
  }

  Tensor fromRaw(const std::string& raw) const {
    Tensor tensor = allocateFor(std::ssize(raw));
    std::memcpy(tensor.bytes(), raw.data(), raw.size());
    return tensor;
  }

  // Each entry holds one element, or one packed byte, in its low bytes.
  template <typename T>
  Tensor fromList(const google::protobuf::RepeatedField<T>& list) const {
    const int64_t width = bytesOf(dtype_);
    Tensor tensor = allocateFor(list.size() * width);
    for (int i = 0; i < list.size(); ++i) std::memcpy(tensor.bytes() + i * width, &list[i], width);
    return tensor;
  }

  const onnx::TensorProto& proto_;
  DType dtype_;
  Ints shape_;
  int64_t bytes_;
};

}  // namespace

std::optional<ExternalData> externalDataOf(const onnx::TensorProto& proto) {
  if (proto.data_location() != onnx::TensorProto::EXTERNAL) return std::nullopt;
  ExternalData data;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") data.location = entry.value();
    if (entry.key() == "offset") data.offset = parseCount(entry);
    if (entry.key() == "length") data.length = parseCount(entry);
  }
  return data;
}

Tensor decodeTensor(const onnx::TensorProto& proto, const std::string& path) {
  Tensor tensor = Decoder(proto).read(path);
  normalizeBits(tensor);
  return tensor;
}

Tensor decodeTensor(const onnx::SparseTensorProto& proto, const std::string& path) {
  const Tensor values = decodeTensor(proto.values(), path);
  const Tensor indices = decodeTensor(proto.indices(), path);
  const Ints shape = shapeOf(proto.dims());
  if (elementCount(shape) > kMaxFoldedBytes / bytesOf(values.dtype())) {
    fail("its dense form [{}] passes Kiln's limit of {} GiB", join(shape, ", "), kMaxFoldedBytes >> 30);
  }
  // An index is a flat position, or a row of coordinates.
  const Ints extents = indices.rank() == 2 ? shape : Ints{elementCount(shape)};
  if (indices.size() != values.size() * std::ssize(extents))
    fail("its sparse indices do not match its values");
  Tensor dense(values.dtype(), shape);
  const int width = bytesOf(dense.dtype());
  for (int64_t i = 0, next = 0; i < values.size(); ++i) {
    int64_t position = 0;
    for (const int64_t extent : extents) {
      const int64_t index = indices.getInt(next++);
      if (index < 0 || index >= extent) fail("its sparse index {} is out of range", index);
      position = position * extent + index;
    }
    std::memcpy(dense.bytes() + position * width, values.bytes() + i * width, width);
  }
  return dense;
}

}  // namespace frontend

Tensor readTensorProto(const std::string& path) {
  const std::string bytes = readFile(path);
  return withContext(path, [&] {
    onnx::TensorProto proto;
    if (bytes.size() > INT32_MAX || !proto.ParseFromString(bytes) || !proto.has_data_type()) {
      fail("this is not an ONNX tensor (a TensorProto), or it is damaged");
    }
    return frontend::decodeTensor(proto, path);
  });
}

}  // namespace kiln
