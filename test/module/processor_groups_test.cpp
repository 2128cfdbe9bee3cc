// Wine shows a single group, so the rules for several are tested here.
#include "lib/runtime/processor_groups.h"

#include <gtest/gtest.h>

namespace kiln {
namespace {

constexpr uint64_t kWholeGroup = (uint64_t{1} << 48) - 1;

/// Two groups of 24 cores, with two threads on each core.
runtime::ProcessorGroups twoSockets(int home, uint64_t processMask, uint64_t systemMask) {
  runtime::ProcessorGroups groups(home, processMask, systemMask);
  for (int core = 0; core < 48; ++core) groups.addCore(core / 24, uint64_t{3} << core % 24 * 2);
  return groups;
}

TEST(ProcessorGroups, AFreeProcessFillsItsOwnAndThenTheOthers) {
  // Both masks are 0 once a process has threads in several groups.
  for (const uint64_t mask : {kWholeGroup, uint64_t{0}}) {
    const runtime::ProcessorGroups groups = twoSockets(1, mask, mask);
    EXPECT_EQ(groups.cores(), 48);
    EXPECT_EQ(groups.threads(), 96);
    EXPECT_EQ(groups.processorsOf(0), kWholeGroup);
    for (int rank = 0; rank < 96; ++rank) EXPECT_EQ(groups.groupOfThread(rank), 1 - rank / 24 % 2) << rank;
  }
}

TEST(ProcessorGroups, AConfinedProcessKeepsToItsProcessors) {
  const runtime::ProcessorGroups groups = twoSockets(1, 0b010011, kWholeGroup);
  EXPECT_EQ(groups.cores(), 2);
  EXPECT_EQ(groups.threads(), 3);
  EXPECT_EQ(groups.groupOfThread(30), 1);
}

}  // namespace
}  // namespace kiln
