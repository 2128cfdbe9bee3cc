#include "lib/runtime/cgroup.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"

namespace kiln {
namespace {

int64_t quotaWith(const std::string& membership, const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root.file(name)).parent_path());
    writeFile(root.file(name), text + "\n");
  };
  if (!membership.empty()) write("proc/self/cgroup", membership);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  return runtime::coreQuota(root.path().c_str());
}

TEST(CoreQuota, IsTheLeastOfAGroupAndThoseAboveIt) {
  EXPECT_EQ(quotaWith("0::/a/b", {{"a/b/cpu.max", "max 100000"}}), 0);
  EXPECT_EQ(quotaWith("0::/a/b", {{"a/cpu.max", "250000 100000"}, {"a/b/cpu.max", "max 100000"}}), 3);
  EXPECT_EQ(quotaWith("0::/a/b", {{"cpu.max", "800000 100000"}, {"a/b/cpu.max", "10000 50000"}}), 1);
  EXPECT_EQ(quotaWith("0::/", {{"cpu.max", "400000 100000"}, {"other/cpu.max", "100000 100000"}}), 4);
  EXPECT_EQ(quotaWith("", {{"cpu.max", "400000 100000"}}), 4);
}

TEST(CoreQuota, IsReadInVersionOneToo) {
  const std::string membership = "5:cpuset:/x\n4:cpu,cpuacct:/docker/id\n0::/y";
  const auto limit = [](const std::string& group, const std::string& quota) {
    return std::map<std::string, std::string>{{group + "/cpu.cfs_quota_us", quota},
                                              {group + "/cpu.cfs_period_us", "100000"}};
  };
  EXPECT_EQ(quotaWith(membership, limit("cpu,cpuacct/docker/id", "200000")), 2);
  EXPECT_EQ(quotaWith(membership, limit("cpu,cpuacct", "500000")), 5);  // As a container sees it.
  EXPECT_EQ(quotaWith(membership, limit("cpu,cpuacct", "-1")), 0);
}

}  // namespace
}  // namespace kiln
