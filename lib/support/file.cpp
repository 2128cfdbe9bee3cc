#include "lib/support/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "lib/support/error.h"

namespace kiln {

namespace fs = std::filesystem;

std::string readFile(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) fail("cannot read '{}': it is a folder, not a file", path);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read '{}': {}", path, std::strerror(errno));
  std::string bytes;
  if (fs::is_regular_file(path, ignored)) bytes.reserve(fs::file_size(path, ignored));
  std::string chunk(1 << 16, '\0');
  while (file.read(chunk.data(), std::ssize(chunk)) || file.gcount() > 0)
    bytes.append(chunk, 0, file.gcount());
  if (file.bad()) fail("cannot read '{}': {}", path, std::strerror(errno));
  return bytes;
}

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  static std::atomic<int> serial;
  std::error_code ignored;
  if (fs::is_other(fs::status(path_, ignored))) {  // Renaming over /dev/null or a pipe would destroy it.
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    temporaryPath_ = fmt::format("{}.{}-{}.tmp", path_, getpid(), serial++);
    // A file with no name leaves nothing behind when the process is killed.
    descriptor_ =
        open(fs::absolute(path_, ignored).parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor_ >= 0 && access("/proc/self/fd", F_OK) != 0) close(std::exchange(descriptor_, -1));
    if (descriptor_ < 0) {
      descriptor_ = open(temporaryPath_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
      named_ = descriptor_ >= 0;
    }
  }
  if (descriptor_ < 0) failToWrite();
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (named_) unlink(temporaryPath_.c_str());
}

void AtomicFile::failToWrite() const { fail("cannot write '{}': {}", path_, std::strerror(errno)); }

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) failToWrite();
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::commit() {
  if (temporaryPath_.empty()) return;
  if (!named_) {
    const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporaryPath_.c_str(), AT_SYMLINK_FOLLOW) != 0)
      failToWrite();
    named_ = true;
  }
  if (rename(temporaryPath_.c_str(), path_.c_str()) != 0) failToWrite();
  named_ = false;
}

void writeFile(const std::string& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

TemporaryFolder::TemporaryFolder() {
  const char* parent = std::getenv("TMPDIR");
  path_ = fmt::format("{}/kiln-XXXXXX", parent != nullptr && *parent != '\0' ? parent : "/tmp");
  if (mkdtemp(path_.data()) == nullptr) {
    fail("cannot create '{}': {}; set TMPDIR to a writable folder", path_, std::strerror(errno));
  }
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace kiln
