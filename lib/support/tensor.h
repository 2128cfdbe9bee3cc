// Tensor data on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lib/support/dtype.h"

namespace kiln {

using Ints = std::vector<int64_t>;

/// The product of `extents`. Refuses a negative extent and a product that passes 2^60.
int64_t elementCount(const Ints& extents);

/// A dense row-major array. Copies share their storage, so only a tensor's maker writes to it.
class Tensor {
 public:
  Tensor() = default;
  /// Zero-filled and aligned to 64 bytes.
  Tensor(DType dtype, Ints shape);

  static Tensor ofDoubles(DType dtype, Ints shape, const std::vector<double>& values);
  static Tensor ofInts(DType dtype, Ints shape, const Ints& values);

  DType dtype() const { return dtype_; }
  const Ints& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size() const { return size_; }
  int64_t byteSize() const { return size_ * bytesOf(dtype_); }

  std::byte* bytes() const { return storage_.get(); }
  template <typename T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(bytes()), static_cast<size_t>(size_)};
  }

  /// Element access for any dtype. The integer forms are exact for integers; U64 travels as its bits.
  double getDouble(int64_t index) const;
  int64_t getInt(int64_t index) const;
  void setDouble(int64_t index, double value);
  void setInt(int64_t index, int64_t value);
  Ints toInts() const;

  /// The same storage under another shape of equal size.
  Tensor reshaped(Ints shape) const;

  /// Equal in dtype, shape and every bit.
  bool operator==(const Tensor& other) const;

 private:
  DType dtype_ = DType::F32;
  Ints shape_{0};
  int64_t size_ = 0;
  std::shared_ptr<std::byte> storage_;
};

/// ||actual - expected|| / ||expected||, where equal infinities and NaNs agree and any other is infinitely
/// wrong. The shapes must be equal; the dtypes need not be.
double relativeError(const Tensor& actual, const Tensor& expected);

}  // namespace kiln
