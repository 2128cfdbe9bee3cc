#include "lib/runtime/cores.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"

namespace kiln {
namespace {

TEST(Cores, CountTheThreadsOfOneOnce) {
  const TemporaryFolder root;
  const char* siblings[] = {"0,2", "1,3", "0,2", "1,3", "4-5", "4-5"};
  for (int processor = 0; processor < 6; ++processor) {
    const std::string folder = root.file(fmt::format("sys/devices/system/cpu/cpu{}/topology", processor));
    std::filesystem::create_directories(folder);
    writeFile(folder + "/thread_siblings_list", std::string(siblings[processor]) + "\n");
  }
  const auto coresOf = [&](uint64_t mask) { return runtime::coresAmong(&mask, 1, root.path().c_str()); };
  EXPECT_EQ(coresOf(0b111111), 3);
  EXPECT_EQ(coresOf(0b000101), 1);
  EXPECT_EQ(coresOf(0b101100), 3);
  EXPECT_EQ(coresOf(0b11000000), 2);  // Those that sysfs does not describe.
}

}  // namespace
}  // namespace kiln
