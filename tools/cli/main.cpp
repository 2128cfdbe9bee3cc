// The `kiln` program: turns each kind of failure into a message and an exit status.
#include <csignal>
#include <cstdio>
#include <new>

#include "lib/support/error.h"
#include "tools/cli/commands.h"

int main(int argc, char** argv) {
  using namespace kiln::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // Passing the limit on a file's size is then a failed write.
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
