// Reading files, and writing them so that a failure loses nothing.
#pragma once

#include <csignal>
#include <functional>
#include <list>
#include <string>
#include <string_view>

namespace kiln {

std::string readFile(const std::string& path);
void readInChunks(const std::string& path, const std::function<void(std::string_view)>& take);

// ---- What no output may replace. An AtomicFile refuses these, by whatever name or link it reaches them.

/// From now on, each file that this process reads, and did not write itself. For a command; a library's
/// caller may well rewrite what it has read.
void protectInputs();
/// Counts a file as read, for one that something other than the functions above reads.
void noteInput(const std::string& path);
/// The file at `path`, or each under it, because Kiln chose that name and did not write them.
void protectForeignFiles(const std::string& path);
/// Refuses now what an AtomicFile would refuse later.
void requireReplaceable(const std::string& path);

/// Up to `count` bytes of a regular file; none if it cannot be read. A negative offset counts from the end.
std::string peekFile(const std::string& path, int64_t offset, size_t count);
inline bool fileStartsWith(const std::string& path, std::string_view start) {
  return peekFile(path, 0, start.size()) == start;
}
/// Whatever the case of the path's letters. `extension` is in lower case, with its dot.
bool hasExtension(std::string_view path, std::string_view extension);

/// While it lives, a request to end the process, such as Ctrl-C, does not reach this thread.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

 private:
  sigset_t previous_{};
};

/// A file that appears at its path, whole, on `commit`, or not at all.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  friend class OutputFiles;

  [[noreturn]] void failToWrite() const;
  /// The part of `commit` that takes time or room.
  void prepare();

  std::string path_;
  std::string temporaryPath_;
  int descriptor_ = -1, replaced_ = -1;
  bool named_ = false;
};

/// Files that belong together. None replaces an earlier one until all are whole on the disk.
class OutputFiles {
 public:
  AtomicFile& add(const std::string& path);
  /// The first file appears last, so whoever sees it finds the others.
  void commit();

 private:
  std::list<AtomicFile> files_;
};

void writeFile(const std::string& path, std::string_view bytes);

/// Makes the signals that end the process remove the temporary folders first. For a command.
void cleanUpOnSignals();

/// A fresh folder, removed with its contents on destruction.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }
  std::string file(std::string_view name) const { return path_ + "/" + std::string(name); }

 private:
  std::string path_;
};

}  // namespace kiln
