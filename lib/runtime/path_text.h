#pragma once

namespace kiln::runtime {

/// A path in a buffer of its own, cut off where that ends.
struct PathText {
  static constexpr int kCapacity = 4096;  // Linux's PATH_MAX.
  char text[kCapacity] = {};

  void append(const char* more) {
    int length = 0;
    while (text[length] != '\0') ++length;
    while (*more != '\0' && length + 1 < kCapacity) text[length++] = *more++;
    text[length] = '\0';
  }
};

}  // namespace kiln::runtime
