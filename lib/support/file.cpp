#include "lib/support/file.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "lib/support/error.h"
#include "lib/support/protected_files.h"

namespace kiln {

namespace fs = std::filesystem;

void readInChunks(const std::string& path, const std::function<void(std::string_view)>& take) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) fail("cannot read '{}': it is a folder, not a file", path);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read '{}': {}", path, std::strerror(errno));
  noteInput(path);
  std::string chunk(1 << 16, '\0');
  while (file.read(chunk.data(), std::ssize(chunk)) || file.gcount() > 0)
    take(std::string_view(chunk).substr(0, file.gcount()));
  if (file.bad()) fail("cannot read '{}': {}", path, std::strerror(errno));
}

std::string readFile(const std::string& path) {
  std::string bytes;
  std::error_code error;
  if (const uintmax_t size = fs::file_size(path, error); !error) bytes.reserve(size);
  readInChunks(path, [&](std::string_view chunk) { bytes += chunk; });
  return bytes;
}

std::string peekFile(const std::string& path, int64_t offset, size_t count) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return "";  // Reading a pipe would wait, and use it up.
  std::ifstream file(path, std::ios::binary);
  std::string bytes(count, '\0');
  file.seekg(offset, offset < 0 ? std::ios::end : std::ios::beg).read(bytes.data(), std::ssize(bytes));
  bytes.resize(file.gcount());
  return bytes;
}

}  // namespace kiln
