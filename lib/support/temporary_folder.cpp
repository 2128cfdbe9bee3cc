#include "lib/support/temporary_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "lib/support/error.h"
#include "lib/support/signals.h"

namespace kiln {
namespace {

/// The folders that exist, where a signal handler can reach them. A command has two or three at a time.
std::array<std::atomic<const char*>, 16> liveFolders;

void replaceLiveFolder(const char* from, const char* to) {
  for (std::atomic<const char*>& slot : liveFolders) {
    if (const char* expected = from; slot.compare_exchange_strong(expected, to)) return;
  }
}

/// With system calls alone, as a signal handler must. Kiln's commands make no folder within one.
void removeFlatFolder(const char* path) {
  const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  alignas(dirent64) char entries[4096];
  for (ssize_t bytes = 0; (bytes = getdents64(folder, entries, sizeof entries)) > 0;) {
    for (const char* next = entries; next < entries + bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(next);
      unlinkat(folder, entry->d_name, 0);
      next += entry->d_reclen;
    }
  }
  close(folder);
  rmdir(path);
}

void cleanUpAndEnd(int request) {
  for (const std::atomic<const char*>& slot : liveFolders) {
    if (const char* path = slot) removeFlatFolder(path);
  }
  std::signal(request, SIG_DFL);
  std::raise(request);
}

}  // namespace

void cleanUpOnSignals() {
  for (const int request : {SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM}) {
    if (std::signal(request, cleanUpAndEnd) == SIG_IGN) std::signal(request, SIG_IGN);  // As under nohup.
  }
}

TemporaryFolder::TemporaryFolder() {
  const char* parent = std::getenv("TMPDIR");
  path_ = fmt::format("{}/kiln-XXXXXX", parent != nullptr && *parent != '\0' ? parent : "/tmp");
  const DeferredSignals untilItIsListed;
  if (mkdtemp(path_.data()) == nullptr) {
    fail("cannot create '{}': {}; set TMPDIR to a writable folder", path_, std::strerror(errno));
  }
  replaceLiveFolder(nullptr, path_.c_str());
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  replaceLiveFolder(path_.c_str(), nullptr);
}

}  // namespace kiln
