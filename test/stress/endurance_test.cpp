// A compiled network under the loads of a long-lived server.
#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "lib/driver/compiler.h"
#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"
#include "lib/target/cpu_spec.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

/// What the process holds.
struct Footprint {
  size_t heapBytes = mallinfo2().uordblks + mallinfo2().hblkhd;
  int64_t mappings = std::ranges::count(readFile("/proc/self/maps"), '\n');
  int64_t threads = entriesIn("/proc/self/task");
  int64_t files = entriesIn("/proc/self/fd");

  static int64_t entriesIn(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  // The allocator keeps a little for itself. A leak of the smallest block each time would be more than this.
  void expectNoMoreThan(const Footprint& before) const {
    EXPECT_LE(heapBytes, before.heapBytes + 16'000);
    EXPECT_LE(mappings, before.mappings + 8);
    EXPECT_LE(threads, before.threads + 2);  // A joined thread takes a moment to leave the list.
    EXPECT_LE(files, before.files);
  }
};

class Endurance : public testing::Test {
 protected:
  static constexpr int64_t kLongest = 12;

  // Helgrind knows no AVX-512.
  Endurance() {
    Case c;
    const Val x = c.input({1, 8, c.symbol("height", 1), c.symbol("width", 1)});
    const Val features = max(convolve(x, c.weight({16, 8, 3, 3})), 0);
    c.output(softmax(convolve(features, c.weight({8, 16, 1, 1})) + x, {1}));
    compile(std::move(c.model), {.arch = baselineCpu().name}, path);
  }

  static Tensor image(int64_t height, int64_t width) {
    return seededTensor(DType::F32, {1, 8, height, width}, 1);
  }

  const TemporaryFolder folder;
  const std::string path = folder.file("model.so");
};

TEST_F(Endurance, EightThreadsAgree) {
  const Tensor input = image(kLongest, kLongest);
  const Tensor expected = Module(path, {.threads = 1}).run({input})[0];
  std::vector<std::jthread> users;
  for (int user = 0; user < 8; ++user) {
    users.emplace_back([&] {
      Module module(path, {.threads = 3});
      for (int round = 0; round < 20; ++round) EXPECT_EQ(module.run({input})[0], expected);
    });
  }
}

TEST_F(Endurance, MemoryStaysFlatOverTenThousandShapes) {
  Module module(path, {.threads = 2});
  const auto runMany = [&](int count) {
    for (int run = 0; run < count; ++run)
      module.run({image(1 + run % kLongest, 1 + run / kLongest % kLongest)});
  };
  runMany(2 * kLongest * kLongest);
  const Footprint before;
  runMany(10'000);
  Footprint().expectNoMoreThan(before);
}

TEST_F(Endurance, MemoryStaysFlatOverAThousandLoads) {
  const auto cycle = [&] { Module(path, {.threads = 2}).run({image(4, 5)}); };
  for (int i = 0; i < 10; ++i) cycle();
  const Footprint before;
  for (int i = 0; i < 1000; ++i) cycle();
  Footprint().expectNoMoreThan(before);
  EXPECT_EQ(readFile("/proc/self/maps").find(path), std::string::npos);
}

// Helgrind sees the machine code of the kernels and the runtime, but does not understand atomics. So each
// context has one thread here, and the pool has its own check under ThreadSanitizer.
TEST_F(Endurance, EightContextsShareNothingThatTheyWrite) {
  if (std::system("command -v valgrind >/dev/null") != 0)
    GTEST_SKIP() << "needs valgrind, which tools/bootstrap test installs";
  const auto races = [&](const char* flags) {
    return std::system(
        fmt::format("cd '{}' && {} -O1 -I. {} '{}/test/stress/eight_threads.c' ./model.so -o users && "
                    "LD_LIBRARY_PATH=. valgrind -q --tool=helgrind --error-exitcode=9 ./users 2>log",
                    folder.path(), KILN_CLANG, flags, std::getenv("KILN_SOURCE_DIR"))
            .c_str());
  };
  EXPECT_EQ(races(""), 0) << readFile(folder.file("log"));
  EXPECT_EQ(WEXITSTATUS(races("-DSHARE_THE_OUTPUT")), 9) << "Helgrind missed a planted race";
}

}  // namespace
}  // namespace kiln::test
