// Lays out the tables of lib/runtime/format.h.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "lib/runtime/checksum.h"
#include "lib/runtime/format.h"

namespace kiln {

inline int64_t alignStorage(int64_t bytes) {
  return (bytes + format::kAlignment - 1) / format::kAlignment * format::kAlignment;
}

class TableWriter {
 public:
  template <typename T>
  format::Table<T> add(const std::vector<T>& items) {
    static_assert(std::has_unique_object_representations_v<T>, "padding would make modules irreproducible");
    return {append({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)}),
            std::ssize(items)};
  }

  format::Text addText(std::string_view text) {
    const int64_t position = append(text);
    bytes_ += '\0';
    return {position, std::ssize(text)};
  }

  /// The weights follow what this returns.
  std::string finish(format::Header header, int64_t weightBytes, format::Checksums checksums) && {
    constexpr int64_t kSumsBytes = sizeof(checksums);
    bytes_.resize(alignStorage(std::ssize(bytes_) + kSumsBytes));
    header.weights = {std::ssize(bytes_), weightBytes};
    std::memcpy(bytes_.data(), &header, sizeof(header));
    const int64_t sumsAt = std::ssize(bytes_) - kSumsBytes;
    checksums.tables =
        format::Checksum()
            .add(bytes_.data(), sumsAt)
            .add(reinterpret_cast<const char*>(&checksums), offsetof(format::Checksums, tables))
            .value();
    std::memcpy(&bytes_[sumsAt], &checksums, kSumsBytes);
    return std::move(bytes_);
  }

 private:
  int64_t append(std::string_view bytes) {
    const size_t position = (bytes_.size() + 7) / 8 * 8;
    bytes_.resize(position);
    bytes_ += bytes;
    return static_cast<int64_t>(position);
  }

  std::string bytes_ = std::string(sizeof(format::Header), '\0');
};

}  // namespace kiln
