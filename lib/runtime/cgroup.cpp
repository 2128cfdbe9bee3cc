#include "lib/runtime/cgroup.h"

#include "lib/runtime/system.h"

namespace kiln::runtime {
namespace {

using Chars = Span<const char>;

class Path {
 public:
  Path& operator+=(Chars part) {
    for (const char c : part) {
      if (length_ < kLongest) text_[length_++] = c;
    }
    text_[length_] = '\0';
    return *this;
  }
  Path& operator+=(const char* part) {
    for (; *part != '\0'; ++part) *this += Chars{part, 1};
    return *this;
  }

  /// What fits of a file in this folder, followed by a zero.
  template <int64_t Capacity>
  Chars read(const char* name, char (&text)[Capacity]) const {
    Path file = *this;
    const int64_t bytes = max<int64_t>(readFile((file += name).text_, text, Capacity - 1), 0);
    text[bytes] = '\0';
    return {text, bytes};
  }

 private:
  static constexpr int64_t kLongest = 1023;
  char text_[kLongest + 1];
  int64_t length_ = 0;
};

/// Removes from `text` what comes before the first `separator`, and that too.
Chars takeUpTo(char separator, Chars& text) {
  int64_t length = 0;
  while (length < text.count && text[length] != separator) ++length;
  const Chars front{text.items, length};
  const int64_t taken = min(length + 1, text.count);
  text = {text.items + taken, text.count - taken};
  return front;
}

/// 0 for "max" and "-1", which mean no limit.
int64_t numberIn(Chars text) {
  int64_t number = 0;
  for (int64_t i = 0; i < text.count && text[i] >= '0' && text[i] <= '9'; ++i)
    number = number * 10 + text[i] - '0';
  return number;
}

int64_t tighter(int64_t a, int64_t b) { return a == 0 || b == 0 ? a + b : min(a, b); }

int64_t quotaOfGroup(const Path& group, bool isVersionTwo) {
  char first[48], second[48];
  Chars rest = group.read(isVersionTwo ? "/cpu.max" : "/cpu.cfs_quota_us", first);
  const int64_t quota = numberIn(takeUpTo(' ', rest));
  if (quota == 0) return 0;
  const int64_t period = numberIn(isVersionTwo ? rest : group.read("/cpu.cfs_period_us", second));
  return period > 0 ? (quota + period - 1) / period : 0;
}

/// In a container the mount starts at the container's group, and the folders below it may not exist.
int64_t quotaAlong(const char* root, Chars controllers, Chars groups) {
  Path folder;
  ((folder += root) += "/sys/fs/cgroup/") += controllers;
  int64_t quota = 0;
  do {
    (folder += "/") += takeUpTo('/', groups);
    quota = tighter(quota, quotaOfGroup(folder, controllers.count == 0));
  } while (groups.count > 0);
  return quota;
}

bool listsCpu(Chars controllers) {
  while (controllers.count > 0) {
    const Chars name = takeUpTo(',', controllers);
    if (name.count == 3 && memcmp(name.items, "cpu", 3) == 0) return true;
  }
  return false;
}

}  // namespace

int64_t coreQuota(const char* root) {
  char text[4096];
  Chars lines = (Path() += root).read("/proc/self/cgroup", text);
  if (lines.count == 0) return quotaAlong(root, {}, {});
  int64_t quota = 0;
  while (lines.count > 0) {
    Chars line = takeUpTo('\n', lines);  // "0::/a/b" in version 2, and "4:cpu,cpuacct:/a/b" in version 1.
    takeUpTo(':', line);
    const Chars controllers = takeUpTo(':', line);
    if (controllers.count == 0 || listsCpu(controllers))
      quota = tighter(quota, quotaAlong(root, controllers, line));
  }
  return quota;
}

}  // namespace kiln::runtime
