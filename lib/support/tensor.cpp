#include "lib/support/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "lib/support/error.h"
#include "lib/support/narrow_float.h"

namespace kiln {
namespace {

constexpr size_t kAlignment = 64;

std::shared_ptr<std::byte> allocateZeroed(int64_t bytes) {
  // calloc leaves fresh pages untouched, which aligned_alloc and memset would not.
  void* block = std::calloc(bytes + kAlignment, 1);
  if (block == nullptr) fail("cannot allocate {} bytes for a tensor; free some memory", bytes);
  auto* first = static_cast<std::byte*>(block);
  const size_t skip = kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
  return {first + skip, [block](std::byte*) { std::free(block); }};
}

uint64_t loadBits(const std::byte* data, int64_t index, int width) {
  uint64_t bits = 0;
  std::memcpy(&bits, data + index * width, width);
  return bits;
}

int64_t truncateSaturating(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(value, -0x1p63));
}

}  // namespace

int64_t elementCount(const Ints& extents) {
  int64_t count = std::ranges::count(extents, 0) > 0 ? 0 : 1;
  for (const int64_t extent : extents) {
    if (extent < 0) fail("a tensor has the negative size {}", extent);
    if (__builtin_mul_overflow(count, extent, &count) || count > int64_t{1} << 60) {
      fail("a tensor has more than 2^60 elements");
    }
  }
  return count;
}

Tensor::Tensor(DType dtype, Ints shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(elementCount(shape_)),
      storage_(allocateZeroed(byteSize())) {}

Tensor Tensor::ofDoubles(DType dtype, Ints shape, const std::vector<double>& values) {
  Tensor tensor(dtype, std::move(shape));
  KILN_CHECK(tensor.size() == std::ssize(values));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.setDouble(i, values[i]);
  return tensor;
}

Tensor Tensor::ofInts(DType dtype, Ints shape, const Ints& values) {
  Tensor tensor(dtype, std::move(shape));
  KILN_CHECK(tensor.size() == std::ssize(values));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.setInt(i, values[i]);
  return tensor;
}

double Tensor::getDouble(int64_t index) const {
  if (dtype_ == DType::F32) return as<float>()[index];
  if (dtype_ == DType::F64) return as<double>()[index];
  if (dtype_ == DType::U64) return static_cast<double>(as<uint64_t>()[index]);
  if (isFloat(dtype_)) return decodeNarrowFloat(dtype_, loadBits(bytes(), index, bytesOf(dtype_)));
  return static_cast<double>(getInt(index));
}

int64_t Tensor::getInt(int64_t index) const {
  if (isFloat(dtype_)) return truncateSaturating(getDouble(index));
  return wrapTo(dtype_, static_cast<int64_t>(loadBits(bytes(), index, bytesOf(dtype_))));
}

void Tensor::setDouble(int64_t index, double value) {
  if (dtype_ == DType::F32) {
    as<float>()[index] = static_cast<float>(value);
  } else if (dtype_ == DType::F64) {
    as<double>()[index] = value;
  } else if (isFloat(dtype_)) {
    const uint32_t code = encodeNarrowFloat(dtype_, value);
    std::memcpy(bytes() + index * bytesOf(dtype_), &code, bytesOf(dtype_));
  } else if (dtype_ == DType::Bool) {
    setInt(index, value != 0 ? 1 : 0);
  } else if (dtype_ == DType::U64 && value >= 0x1p63) {
    as<uint64_t>()[index] = value >= 0x1p64 ? ~uint64_t{0} : static_cast<uint64_t>(value);
  } else {
    setInt(index, truncateSaturating(value));
  }
}

void Tensor::setInt(int64_t index, int64_t value) {
  if (isFloat(dtype_)) return setDouble(index, static_cast<double>(value));
  const int64_t wrapped = wrapTo(dtype_, value);
  std::memcpy(bytes() + index * bytesOf(dtype_), &wrapped, bytesOf(dtype_));
}

Ints Tensor::toInts() const {
  Ints values(size_);
  for (int64_t i = 0; i < size_; ++i) values[i] = getInt(i);
  return values;
}

Tensor Tensor::reshaped(Ints shape) const {
  KILN_CHECK(elementCount(shape) == size_);
  Tensor view = *this;
  view.shape_ = std::move(shape);
  return view;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (size_ == 0 || bytes() == other.bytes() || std::memcmp(bytes(), other.bytes(), byteSize()) == 0);
}

double relativeError(const Tensor& actual, const Tensor& expected) {
  KILN_CHECK(actual.shape() == expected.shape());
  long double error = 0;
  long double norm = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const long double got = actual.getDouble(i);
    const long double want = expected.getDouble(i);
    if (std::isfinite(got) && std::isfinite(want)) {
      error += (got - want) * (got - want);
      norm += want * want;
    } else if (got != want && !(std::isnan(got) && std::isnan(want))) {
      return std::numeric_limits<double>::infinity();
    }
  }
  return static_cast<double>(std::sqrt(norm > 0 ? error / norm : error));
}

}  // namespace kiln
