// Folders for the files that a command needs only while it runs.
#pragma once

#include <string>
#include <string_view>

namespace kiln {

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
