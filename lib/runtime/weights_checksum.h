// The checksum of a module's weights. Every load reads them all, so it must keep up with memory on the
// vectors that every processor has, which `Checksum` does not.
//
// It sums each 8-byte word, and the product of the word's two halves after a salt for its position is mixed
// in.
#pragma once

#include <stdint.h>

namespace kiln::format {

constexpr int64_t kChecksumLine = 64;

/// The share of `count` bytes that lie `offset` into the weights; both are multiples of kChecksumLine. The
/// checksum is the sum of all shares.
inline uint64_t weightsChecksum(const char* bytes, int64_t count, int64_t offset = 0) {
  using Words = uint64_t __attribute__((vector_size(16)));
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
  constexpr int64_t kAhead = 4096;               // A processor does not prefetch across pages by itself.
  Words salts = (Words{1, 2} + static_cast<uint64_t>(offset / 8)) * kOdd, products = {}, sums = {};
  for (int64_t line = 0; line < count; line += kChecksumLine) {
    __builtin_prefetch(bytes + (line + kAhead < count ? line + kAhead : line));
    for (int64_t at = 0; at < kChecksumLine; at += sizeof(Words)) {
      Words words;
      __builtin_memcpy(&words, bytes + line + at, sizeof(words));
      const Words salted = words ^ salts;
      products += (salted & UINT32_MAX) * (salted >> 32);
      sums += words;
      salts += 2 * kOdd;
    }
  }
  sums += products;
  return sums[0] + sums[1];
}

}  // namespace kiln::format
