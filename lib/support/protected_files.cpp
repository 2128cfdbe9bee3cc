// The one place that decides whether a file may be replaced.
#include "lib/support/protected_files.h"

#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "lib/support/error.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

enum class Role : uint8_t { Input, Foreign, Output };

/// The device, the inode and the time of the last change, since a removed file's inode is used again.
using Identity = std::tuple<dev_t, ino_t, time_t, long>;

struct Ledger {
  struct Entry {
    Role role;
    std::string path;
  };
  std::mutex mutex;
  std::map<Identity, Entry> entries;
  bool protectsInputs = false;
};

Ledger& ledger() {
  static Ledger only;
  return only;
}

/// None for what holds nothing to lose: a missing or an empty file, a device or a pipe.
std::optional<Identity> identityOf(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0)
    return std::nullopt;
  return Identity{status.st_dev, status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

/// A file keeps the first role that it is given.
void note(const std::string& path, Role role) {
  const std::scoped_lock lock(ledger().mutex);
  if (role != Role::Foreign && !ledger().protectsInputs) return;
  if (const auto identity = identityOf(path)) ledger().entries.try_emplace(*identity, role, path);
}

}  // namespace

void protectInputs() {
  const std::scoped_lock lock(ledger().mutex);
  ledger().protectsInputs = true;
}

void noteInput(const std::string& path) { note(path, Role::Input); }
void noteOutput(const std::string& path) { note(path, Role::Output); }

void protectForeignFiles(const std::string& path) {
  note(path, Role::Foreign);
  std::error_code error;
  for (fs::recursive_directory_iterator next(path, fs::directory_options::skip_permission_denied, error);
       next != fs::recursive_directory_iterator(); next.increment(error)) {
    note(next->path(), Role::Foreign);
  }
}

void requireReplaceable(const std::string& path) {
  const std::optional<Identity> identity = identityOf(path);
  const std::scoped_lock lock(ledger().mutex);
  const auto found = identity ? ledger().entries.find(*identity) : ledger().entries.end();
  if (found == ledger().entries.end()) return;
  const auto& [role, knownAs] = found->second;
  if (role == Role::Input) {
    fail("cannot write '{}': this command reads it{}; give the output another name", path,
         knownAs == path ? "" : fmt::format(" as '{}'", knownAs));
  }
  if (role == Role::Foreign)
    fail("cannot write '{}': Kiln did not write the file there; move it, or give the output another name",
         path);
}

}  // namespace kiln
