// The `kiln` program: turns each kind of failure into a message and an exit status.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <new>

#include "lib/support/error.h"
#include "lib/support/protected_files.h"
#include "lib/support/temporary_folder.h"
#include "tools/cli/commands.h"

namespace {

// Otherwise the next file to be opened would take a closed stream's number, and its text. They are opened for
// reading, so that results which reach nobody are still an error.
void occupyClosedStreams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

// fmt::print throws when a write fails, and a message that cannot be shown must not change the outcome.
void ignoreLostMessages() {
  const auto forward = [](void*, const char* text, size_t size) {
    const ssize_t written = write(STDERR_FILENO, text, size);
    return written > 0 ? written : static_cast<ssize_t>(size);
  };
  if (FILE* stream = fopencookie(nullptr, "w", {.write = forward})) {
    std::setvbuf(stream, nullptr, _IONBF, 0);
    stderr = stream;
  }
}

}  // namespace

int main(int argc, char** argv) {
  using namespace kiln::cli;
  occupyClosedStreams();
  ignoreLostMessages();
  std::signal(SIGXFSZ, SIG_IGN);  // Passing the limit on a file's size is then a failed write.
  kiln::protectInputs();
  kiln::cleanUpOnSignals();
  try {
    std::vector<std::string> words(argv + 1, argv + argc);
    if (("/" + std::string(argv[0])).ends_with("/compile")) words.insert(words.begin(), "compile");
    const int status = dispatch(std::move(words));
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      kiln::fail("cannot write to the standard output");
    return status;
  } catch (const kiln::UserError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return kBadInput;
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "error: out of memory\n");
    return kBadInput;
  } catch (const std::exception& error) {
    fmt::print(stderr, "internal error: {}\nThis is a bug in Kiln; please report it.\n", error.what());
    return kBug;
  }
}
