// A checksum against damage, not against forgery. Modules carry it, and they link no library.
//
// It is the sum of the 8-byte words, each scrambled together with its position. The scrambling is one to one,
// so a change within one word always shows, and any other change does but for a chance of 2^-64. No word
// waits for the one before, so it runs at about the speed of memory.
#pragma once

#include <stdint.h>

namespace kiln::format {

class Checksum {
 public:
  Checksum() = default;
  /// For a part that starts `offset` bytes, a multiple of 8, into the whole. See `append`.
  explicit Checksum(int64_t offset) : salt_(static_cast<uint64_t>(offset / 8) * kOdd) {}

  /// Continues with the part that starts where this one ends.
  void append(const Checksum& part) {
    const uint64_t sum = sum_;
    *this = part;
    sum_ += sum;
  }

  /// The result does not depend on how the bytes are divided among the calls.
  Checksum& add(const char* bytes, int64_t count) {
    const char* const end = bytes + count;
    while (bytes != end && pendingBits_ != 0) addByte(*bytes++);
    uint64_t sum = sum_, salt = salt_;
    for (; end - bytes >= 8; bytes += 8) {
      uint64_t word = 0;
      __builtin_memcpy(&word, bytes, 8);
      sum += scrambled(word ^ (salt += kOdd));
    }
    sum_ = sum;
    salt_ = salt;
    while (bytes != end) addByte(*bytes++);
    return *this;
  }

  uint64_t value() const { return sum_ + scrambled(pending_ ^ (salt_ + kOdd)) + pendingBits_; }

 private:
  static constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.

  static uint64_t scrambled(uint64_t x) {
    x = (x ^ (x >> 32)) * kOdd;
    x = (x ^ (x >> 29)) * kOdd;
    return x ^ (x >> 32);
  }

  void addByte(char byte) {
    pending_ |= uint64_t{static_cast<unsigned char>(byte)} << pendingBits_;
    if ((pendingBits_ += 8) < 64) return;
    sum_ += scrambled(pending_ ^ (salt_ += kOdd));
    pending_ = pendingBits_ = 0;
  }

  uint64_t sum_ = 0, salt_ = 0, pending_ = 0, pendingBits_ = 0;
};

}  // namespace kiln::format
