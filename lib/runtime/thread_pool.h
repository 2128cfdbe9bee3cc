// The threads that run a CPU kernel's blocks.
//
// A launch cuts its blocks into chunks and deals each thread one contiguous share, so that the same thread
// meets the same part of a tensor in one kernel after another. A thread takes chunks from the front of its
// own share, and then from the back of the others'. The launch ends when its chunks are done, not when all
// threads have turned up, so a worker that is asleep or descheduled delays nothing. Only a worker that gets a
// share is woken.
//
// Several callers may launch at once. Each works on its own launch, so none waits for another, and takes the
// place of one worker. The workers that are left serve them all.
#pragma once

#include "lib/runtime/system.h"

namespace kiln::runtime {

struct Job {
  void (*kernel)(const int64_t* args, int64_t block, void* scratch);
  const int64_t* args;
  int64_t blocks;
  char* scratch;
  int64_t scratchStride;
  bool flushesDenormals = false;
  /// If set, the calling thread asks it between chunks, with the share done. False abandons the launch.
  bool (*goesOn)(void* watcher, double done) = nullptr;
  void* watcher = nullptr;
};

/// A counter that threads wait on: spinning at first, then asleep.
class Signal {
 public:
  uint32_t value() const { return __atomic_load_n(&value_, __ATOMIC_ACQUIRE); }
  void raise();
  void awaitChange(uint32_t seen, int64_t spinNs);

 private:
  uint32_t value_ = 0;
  uint32_t sleepers_ = 0;
};

class ThreadPool {
 public:
  /// Holds one caller's launches.
  struct Lane;

  ~ThreadPool();

  /// `threads` counts one caller.
  [[nodiscard]] bool configure(int threads);
  int size() const { return static_cast<int>(workers_.count); }

  /// Starts the workers unless they run in this process. Returns null if there is no memory.
  Lane* enter();
  void run(Lane& lane, const Job& job);
  void leave(Lane& lane);

 private:
  /// Keeps what different threads write on different pairs of cache lines.
  using Padding = char[128];

  /// The first stands for the caller, and has no thread.
  struct Worker {
    ThreadPool* pool;
    uintptr_t handle;
    Signal launched;
    Padding padding;
  };

  struct Share {
    uint64_t chunks;  ///< The first in the low half, and the one after the last in the high half.
    Padding padding;
  };

  static void* serve(void* worker);
  static int64_t claim(Share& share, bool fromFront);
  void ensureWorkers();
  Lane* firstLane() const { return __atomic_load_n(&lanes_, __ATOMIC_ACQUIRE); }
  Lane* addLane();
  void work(Lane& lane, int64_t self) const;

  Array<Worker> workers_;
  Lane* lanes_ = nullptr;  ///< The list only grows, so workers walk it without a lock.
  int64_t spinNs_ = 0;
  int process_ = 0, callers_ = 0;
  uint32_t lock_ = 0;
  bool stopping_ = false;
};

}  // namespace kiln::runtime
