#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "tools/segment/errors.h"
#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

// The loader maps a file that is cut short, and then faults on what is missing.
void reportCutModule(int /*signal*/) {
  constexpr std::string_view kMessage =
      "error: the module is cut short or damaged; copy or compile it again\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace

std::string_view systemName() { return "Linux"; }

std::vector<std::string> argumentsInUtf8(int count, char** arguments) {
  return {arguments + 1, arguments + count};
}

void* loadFunction(const std::filesystem::path& module, const char* name) {
  std::signal(SIGBUS, reportCutModule);
  void* library = dlopen(std::filesystem::absolute(module).c_str(), RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) fail("cannot load it as a Kiln module for Linux: {}", dlerror());
  return function;
}

gzFile openWithZlib(const std::filesystem::path& path, const char* mode) {
  return gzopen(path.c_str(), mode);
}

void flushToDisk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = file < 0 || fsync(file) != 0 ? errno : 0;
  close(file);
  if (error != 0) fail("cannot write it: {}", std::strerror(error));
}

int64_t physicalMemoryBytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

bool errorsGoToTerminal() { return isatty(STDERR_FILENO) != 0; }

}  // namespace kiln::segment
