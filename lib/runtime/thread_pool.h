// The threads that run a CPU kernel's blocks.
//
// A launch cuts its blocks into chunks and deals each thread one contiguous share, so that the same thread
// meets the same part of a tensor in one kernel after another. A thread takes chunks from the front of its
// own share, and then from the back of the others'. The launch ends when its chunks are done, not when all
// threads have turned up, so a worker that is asleep or descheduled delays nothing. Only a worker that gets a
// share is woken.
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
  ~ThreadPool();

  /// `threads` counts the caller's.
  [[nodiscard]] bool configure(int threads);
  int size() const { return static_cast<int>(threads_.count); }
  /// Starts the workers unless they run in this process; a forked child has none of its parent's.
  void ensureWorkers();
  void run(const Job& job);

 private:
  /// Keeps what different threads write on different pairs of cache lines.
  using Padding = char[128];

  struct Thread {
    uint64_t share;  ///< Its first chunk in the low half, and the one after its last in the high half.
    ThreadPool* pool;
    uintptr_t handle;
    Signal launched;
    Padding padding;
  };

  static void* serve(void* thread);
  static int64_t claim(Thread& owner, bool fromFront);
  void work(int64_t self);

  Array<Thread> threads_;
  int64_t spinNs_ = 0;
  int process_ = 0;
  bool stopping_ = false, isAbandoned_ = false;

  Job job_{};
  int64_t chunks_ = 0;
  [[maybe_unused]] Padding padding_;
  int64_t unfinished_ = 0;
  Signal finished_;
};

}  // namespace kiln::runtime
