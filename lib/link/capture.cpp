#include "lib/link/capture.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <future>
#include <optional>

#include "lib/support/error.h"

namespace kiln {
namespace {

struct PipeEnd {
  PipeEnd(const std::string& path, int mode) : descriptor(open(path.c_str(), mode | O_CLOEXEC)) {
    if (descriptor < 0) fail("cannot open '{}': {}", path, std::strerror(errno));
  }
  PipeEnd(const PipeEnd&) = delete;
  ~PipeEnd() { close(descriptor); }

  std::string readAll() const {
    std::string bytes, chunk(1 << 16, '\0');
    while (const ssize_t count = read(descriptor, chunk.data(), chunk.size())) {
      KILN_CHECK(count > 0 || errno == EINTR);
      if (count > 0) bytes.append(chunk, 0, count);
    }
    return bytes;
  }

  int descriptor;
};

}  // namespace

std::string captureOutput(const std::string& path, const std::function<void()>& write) {
  if (mkfifo(path.c_str(), 0600) != 0)
    fail("cannot create '{}': {}; free some room or set TMPDIR", path, std::strerror(errno));
  std::optional<PipeEnd> reader;
  std::future<std::string> bytes;
  {
    // The reader meets the end when this closes, however often `write` opens the pipe, and if it throws.
    const PipeEnd writer(path, O_RDWR);
    reader.emplace(path, O_RDONLY);
    bytes = std::async(std::launch::async, [&] { return reader->readAll(); });
    write();
  }
  return bytes.get();
}

}  // namespace kiln
