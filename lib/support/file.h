// Reading files, and writing them so that a failure loses nothing.
#pragma once

#include <string>
#include <string_view>

namespace kiln {

std::string readFile(const std::string& path);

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
  [[noreturn]] void failToWrite() const;

  std::string path_;
  std::string temporaryPath_;
  int descriptor_ = -1;
  bool named_ = false;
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
