#include "lib/runtime/cores.h"

#include "lib/runtime/cgroup.h"
#include "lib/runtime/error.h"
#include "lib/runtime/system.h"

namespace kiln::runtime {
namespace {

/// The lowest-numbered processor of the same core, from a list such as "3,67" or "2-3".
int64_t firstSibling(int64_t processor, const char* root) {
  Message path;
  path.append(root);
  path.append("/sys/devices/system/cpu/cpu");
  path.append(processor);
  path.append("/topology/thread_siblings_list");
  char list[8] = {};
  if (readFile(path.text(), list, sizeof(list) - 1) <= 0) return processor;
  int64_t first = 0;
  for (const char* digit = list; *digit >= '0' && *digit <= '9'; ++digit) first = first * 10 + *digit - '0';
  return min(first, processor);
}

}  // namespace

int withinQuota(int64_t count) {
  const int64_t quota = coreQuota("");
  return static_cast<int>(max<int64_t>(quota > 0 ? min(count, quota) : count, 1));
}

int coresAmong(const uint64_t* mask, int words, const char* root) {
  uint64_t seen[kMaskWords] = {};
  for (int64_t processor = 0; processor < 64 * words; ++processor) {
    if ((mask[processor / 64] >> processor % 64 & 1) == 0) continue;
    const int64_t core = firstSibling(processor, root);
    seen[core / 64] |= uint64_t{1} << core % 64;
  }
  int cores = 0;
  for (const uint64_t word : seen) cores += __builtin_popcountll(word);
  return cores;
}

}  // namespace kiln::runtime
