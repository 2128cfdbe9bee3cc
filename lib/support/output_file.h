// Writing files so that a failure loses nothing.
#pragma once

#include <list>
#include <string>
#include <string_view>

namespace kiln {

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

}  // namespace kiln
