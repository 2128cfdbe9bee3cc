// What the importer refuses to go past. Each limit lies well above what real models need.
#pragma once

#include <cstdint>

namespace kiln::frontend {

constexpr int64_t kNewestOpset = 29;
constexpr int64_t kMaxRank = 32;
/// Of subgraphs and function calls within each other.
constexpr int64_t kMaxNesting = 64;
/// After functions are inlined and loops over sequences unrolled.
constexpr int64_t kMaxNodes = 2'000'000;
/// Of a sequence, of the list of a Split's outputs, and of the like.
constexpr int64_t kMaxListLength = 65'536;
/// Of a constant that a node computes from smaller ones.
constexpr int64_t kMaxFoldedBytes = int64_t{16} << 30;
/// Of a symbolic input dim that `--dim` does not bound.
constexpr int64_t kMaxInputDim = INT32_MAX;
/// Of a size that is read from a tensor, and of an integer attribute that counts elements.
constexpr int64_t kMaxSize = int64_t{1} << 40;

}  // namespace kiln::frontend
