// Windows divides a machine into groups of at most 64 processors. Before Windows 11, a thread stays in the
// group of the one that started it unless it is moved.
#pragma once

#include <stdint.h>

namespace kiln::runtime {

/// The cores that a process may use.
class ProcessorGroups {
 public:
  /// `home` is the calling thread's group, and the masks are those of GetProcessAffinityMask. A process
  /// that has been given only some processors of its group keeps to them. Any other may use every group.
  ProcessorGroups(int home, uint64_t processMask, uint64_t systemMask)
      : home_(home), confinement_(processMask != systemMask ? processMask : 0) {}

  void addCore(int group, uint64_t processors) {
    if (confinement_ != 0) processors &= group == home_ ? confinement_ : 0;
    if (processors == 0 || group >= kMostGroups) return;
    groups_[group].processors |= processors;
    ++groups_[group].cores;
    ++cores_;
    threads_ += __builtin_popcountll(processors);
  }

  int cores() const { return cores_ > 0 ? cores_ : 1; }
  int threads() const { return threads_ > 0 ? threads_ : 1; }
  int home() const { return home_; }
  uint64_t processorsOf(int group) const { return groups_[group].processors; }

  /// A team takes one core for each thread: those of the home group first, and then those of the others.
  int groupOfThread(int rank) const {
    rank %= cores();
    for (int i = 0; i < kMostGroups; ++i) {
      const int group = (home_ + i) % kMostGroups;
      if ((rank -= groups_[group].cores) < 0) return group;
    }
    return home_;
  }

 private:
  static constexpr int kMostGroups = 64;
  struct Group {
    uint64_t processors = 0;
    int cores = 0;
  };

  int home_;
  uint64_t confinement_;
  Group groups_[kMostGroups];
  int cores_ = 0, threads_ = 0;
};

}  // namespace kiln::runtime
