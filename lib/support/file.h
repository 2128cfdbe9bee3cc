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
