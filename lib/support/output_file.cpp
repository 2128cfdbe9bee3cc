#include "lib/support/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "lib/support/error.h"
#include "lib/support/protected_files.h"
#include "lib/support/signals.h"

namespace kiln {

namespace fs = std::filesystem;

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  static std::atomic<int> serial;
  std::error_code ignored;
  if (fs::is_directory(path_, ignored)) fail("cannot write '{}': it is a folder", path_);
  requireReplaceable(path_);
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
  close(replaced_);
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

void AtomicFile::prepare() {
  if (temporaryPath_.empty() || named_) return;
  // While the earlier file is open, the rename does not wait for its blocks to be freed.
  replaced_ = open(path_.c_str(), O_PATH | O_CLOEXEC);
  const std::string self = fmt::format("/proc/self/fd/{}", descriptor_);
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporaryPath_.c_str(), AT_SYMLINK_FOLLOW) != 0) failToWrite();
  named_ = true;
}

void AtomicFile::commit() {
  const DeferredSignals deferred;
  requireReplaceable(path_);  // It may have been read since.
  prepare();
  if (named_ && rename(temporaryPath_.c_str(), path_.c_str()) != 0) failToWrite();
  named_ = false;
  noteOutput(path_);
}

AtomicFile& OutputFiles::add(const std::string& path) {
  const auto normal = [](const std::string& name) { return fs::absolute(name).lexically_normal(); };
  for (const AtomicFile& file : files_) {
    if (!file.temporaryPath_.empty() && normal(file.path_) == normal(path))
      fail("two outputs are both named '{}'; rename one", path);
  }
  return files_.emplace_front(path);
}

void OutputFiles::commit() {
  // Some file systems start to write a file out when it replaces another, which would hold up the renames.
  for (const AtomicFile& file : files_) {
    requireReplaceable(file.path_);
    if (access(file.path_.c_str(), F_OK) == 0) sync_file_range(file.descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
  }
  const DeferredSignals deferred;
  for (AtomicFile& file : files_) file.prepare();
  for (AtomicFile& file : files_) file.commit();
}

void writeFile(const std::string& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace kiln
