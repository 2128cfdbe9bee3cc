// Walks over tensors by strides, and the copies and conversions that the evaluator builds on them.
#pragma once

#include <array>
#include <functional>

#include "lib/support/tensor.h"

namespace kiln::reference {

/// A stretch of a walk: element i of operand k lies at start[k] + i * step[k].
struct Run {
  int64_t length = 0;
  std::array<int64_t, 4> start{}, step{};

  int64_t at(int operand, int64_t i) const { return start[operand] + i * step[operand]; }
};

/// Covers `shape` with runs, given the strides of up to four operands. Runs may be visited in parallel.
void forEachRun(const Ints& shape, const std::vector<Ints>& strides,
                const std::function<void(const Run&)>& body);

Ints stridesOf(const Ints& shape);
/// The strides that read `shape` broadcast to `rank` axes.
Ints broadcastStrides(const Ints& shape, size_t rank);
/// Steps `index` through `shape` in row-major order. Returns false once it wraps round.
bool advance(Ints& index, const Ints& shape);

/// Some of a tensor's elements.
struct View {
  const Tensor& tensor;
  Ints strides = stridesOf(tensor.shape());
  int64_t offset = 0;
};
void copyElements(const Ints& shape, const View& from, const View& to);
/// A dense copy of the view.
Tensor collect(const Ints& shape, const View& from);
Tensor transposed(const Tensor& x, const Ints& perm);

/// As the "cast" op. Returns `x` itself if it has that dtype.
Tensor converted(const Tensor& x, DType to, bool saturate = false);

}  // namespace kiln::reference
