// Reading files.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace kiln {

std::string readFile(const std::string& path);
void readInChunks(const std::string& path, const std::function<void(std::string_view)>& take);

/// Up to `count` bytes of a regular file; none if it cannot be read. A negative offset counts from the end.
std::string peekFile(const std::string& path, int64_t offset, size_t count);
inline bool fileStartsWith(const std::string& path, std::string_view start) {
  return peekFile(path, 0, start.size()) == start;
}

}  // namespace kiln
