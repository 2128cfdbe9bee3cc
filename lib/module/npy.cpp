#include "lib/module/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::array kNumpyTypes = {DType::Bool, DType::I8,  DType::I16, DType::I32, DType::I64, DType::U8,
                                    DType::U16,  DType::U32, DType::U64, DType::F16, DType::F32, DType::F64};

std::string typeCode(DType dtype) {
  const char kind = dtype == DType::Bool ? 'b' : isFloat(dtype) ? 'f' : isSignedInt(dtype) ? 'i' : 'u';
  return fmt::format("{}{}", kind, bytesOf(dtype));
}

[[noreturn]] void refuseHeader() { fail("its .npy header is damaged; save it again with numpy.save"); }

/// The text that follows `key` in the header, which is a Python dict.
std::string_view valueOf(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start = header.find_first_not_of(": ", colon);
  if (start == std::string_view::npos) refuseHeader();
  return header.substr(start);
}

DType parseType(std::string_view description) {
  const std::string_view code = description.substr(0, description.find_first_of("'\"", 1));
  for (const DType dtype : kNumpyTypes) {
    if (code.size() > 2 && code.substr(2) == typeCode(dtype)) return dtype;
  }
  fail("it holds the NumPy type {}; save bool, integer or real numbers", quote(code.substr(1, 20)));
}

Ints parseShape(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) refuseHeader();
  Ints shape;
  for (const std::string& item : split(text.substr(1, end - 1), ',')) {
    const size_t start = item.find_first_not_of(' ');
    if (start == std::string::npos) continue;
    if (std::from_chars(&item[start], item.data() + item.size(), shape.emplace_back()).ec != std::errc{})
      refuseHeader();
  }
  return shape;
}

void copyColumnMajor(const char* from, const Tensor& to) {
  const int width = bytesOf(to.dtype());
  for (int64_t i = 0; i < to.size(); ++i) {
    int64_t source = 0, rest = i;
    for (int axis = to.rank() - 1; axis >= 0; rest /= to.shape()[axis--]) {
      source = source * to.shape()[axis] + rest % to.shape()[axis];
    }
    std::memcpy(to.bytes() + i * width, from + source * width, width);
  }
}

void swapBytes(const Tensor& tensor) {
  const int width = bytesOf(tensor.dtype());
  for (int64_t i = 0; i < tensor.size(); ++i)
    std::reverse(tensor.bytes() + i * width, tensor.bytes() + (i + 1) * width);
}

/// Removes the header from the front of `bytes`.
std::string_view takeHeader(std::string_view& bytes) {
  constexpr size_t kVersionAt = 6, kLengthAt = 8;
  if (!bytes.starts_with(kNpyMagic) || bytes.size() < kLengthAt + 4) refuseHeader();
  const size_t lengthBytes = bytes[kVersionAt] == 1 ? 2 : 4;
  size_t length = 0;
  std::memcpy(&length, &bytes[kLengthAt], lengthBytes);
  bytes.remove_prefix(kLengthAt + lengthBytes);
  if (length > bytes.size()) refuseHeader();
  const std::string_view header = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return header;
}

}  // namespace

Tensor parseNpy(std::string_view bytes) {
  const std::string_view header = takeHeader(bytes);
  const std::string_view description = valueOf(header, "descr");
  const DType dtype = parseType(description);
  const Ints shape = parseShape(valueOf(header, "shape"));
  if (elementCount(shape) > std::ssize(bytes) / bytesOf(dtype)) {
    fail("it is cut short: {} bytes cannot hold {}[{}]", bytes.size(), nameOf(dtype), join(shape, ", "));
  }
  Tensor tensor(dtype, shape);
  if (valueOf(header, "fortran_order").starts_with("True")) {
    copyColumnMajor(bytes.data(), tensor);
  } else {
    std::memcpy(tensor.bytes(), bytes.data(), tensor.byteSize());
  }
  if (description[1] == '>') swapBytes(tensor);
  return tensor;
}

DType numpyTypeFor(DType dtype) {
  if (dtype == DType::Index) return DType::I64;
  return std::ranges::count(kNumpyTypes, dtype) > 0 ? dtype : computeType(dtype);
}

std::string npyHeader(const Tensor& tensor) {
  constexpr size_t kPreamble = 10, kAlignment = 64;
  std::string fields =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{}), }}", typeCode(tensor.dtype()),
                  join(tensor.shape(), ", "), tensor.rank() == 1 ? "," : "");
  fields.append(kAlignment - 1 - (kPreamble + fields.size()) % kAlignment, ' ').append("\n");
  const std::string versionAndLength = {1, 0, static_cast<char>(fields.size()),
                                        static_cast<char>(fields.size() >> 8)};
  return std::string(kNpyMagic) + versionAndLength + fields;
}

}  // namespace kiln
