// Pruned weights, for every target's tests.
#pragma once

#include "lib/module/inputs.h"
#include "test/harness/harness.h"

namespace kiln::test {

/// Keeps one in `keepOneIn` blocks of a matrix, or none if that is 0.
inline Tensor pruned(const Ints& shape, int64_t blockRows, int64_t blockColumns, int64_t keepOneIn) {
  Tensor weight = seededTensor(DType::F32, shape, 5);
  for (int64_t i = 0; i < weight.size(); ++i) {
    const int64_t block = i / shape[1] / blockRows * 7 + i % shape[1] / blockColumns * 3;
    if (keepOneIn == 0 || block % keepOneIn != 0) weight.setDouble(i, 0);
  }
  return weight;
}

}  // namespace kiln::test
