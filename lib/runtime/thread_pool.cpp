#include "lib/runtime/thread_pool.h"

#include "lib/runtime/cores.h"

namespace kiln::runtime {
namespace {

// Long enough to bridge the gaps within a run, since waking a thread costs tens of microseconds.
constexpr int64_t kSpinNs = 1'000'000;
constexpr int kSpinsBetweenClockReads = 64;
constexpr int64_t kChunksPerThread = 64;
constexpr uint64_t kHighOne = uint64_t{1} << 32;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

/// Where part `index` starts when `total` is cut into `parts` that differ by at most one.
int64_t startOfPart(int64_t index, int64_t total, int64_t parts) {
  return total / parts * index + total % parts * index / parts;
}

/// An x86 core takes about 150 cycles over each multiplication that meets a denormal number, unless it may
/// take them for zero. Arm cores are not slowed.
class DenormalsFlushed {
 public:
#ifdef __x86_64__
  explicit DenormalsFlushed(bool wanted) : previous_(__builtin_ia32_stmxcsr()), wanted_(wanted) {
    constexpr uint32_t kFlushResults = 1 << 15, kFlushOperands = 1 << 6;
    if (wanted_) __builtin_ia32_ldmxcsr(previous_ | kFlushResults | kFlushOperands);
  }
  ~DenormalsFlushed() {
    if (wanted_) __builtin_ia32_ldmxcsr(previous_);
  }

 private:
  uint32_t previous_;
  bool wanted_;
#else
  explicit DenormalsFlushed(bool /*wanted*/) {}
#endif
};

void runChunk(const Job& job, int64_t chunk, int64_t chunks, int64_t thread) {
  const DenormalsFlushed mode(job.flushesDenormals);
  const int64_t end = startOfPart(chunk + 1, job.blocks, chunks);
  for (int64_t block = startOfPart(chunk, job.blocks, chunks); block < end; ++block) {
    job.kernel(job.args, block, job.scratch + thread * job.scratchStride);
  }
}

bool goesOn(const Job& job, int64_t done, int64_t total) {
  return job.goesOn == nullptr ||
         job.goesOn(job.watcher, static_cast<double>(min(done, total)) / static_cast<double>(total));
}

}  // namespace

void Signal::raise() {
  __atomic_add_fetch(&value_, 1, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&sleepers_, __ATOMIC_SEQ_CST) != 0) futexWakeAll(&value_);
}

void Signal::awaitChange(uint32_t seen, int64_t spinNs) {
  if (value() != seen) return;
  for (const int64_t deadline = nanoseconds() + spinNs; nanoseconds() < deadline;) {
    for (int i = 0; i < kSpinsBetweenClockReads; ++i) {
      if (value() != seen) return;
      relax();
    }
  }
  __atomic_add_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(&value_, __ATOMIC_SEQ_CST) == seen) futexWait(&value_, seen);
  __atomic_sub_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
}

ThreadPool::~ThreadPool() {
  if (process_ != processId()) return;
  __atomic_store_n(&stopping_, true, __ATOMIC_RELEASE);
  for (Thread& thread : threads_) {
    thread.launched.raise();
    if (thread.handle != 0) pthread_join(thread.handle, nullptr);
  }
}

bool ThreadPool::configure(int threads) {
  // With more threads than cores, a spinning thread takes the core from the one that it waits for.
  spinNs_ = threads <= usableThreads() ? kSpinNs : 0;
  return threads_.allocate(threads);
}

void ThreadPool::ensureWorkers() {
  if (size() == 1 || process_ == processId()) return;
  process_ = processId();
  // The parent may have been in the middle of a launch.
  finished_ = {};
  for (Thread& thread : threads_) thread = {};
  for (int i = 1; i < size(); ++i) {
    threads_[i].pool = this;
    // The others take over the share of a worker that the system refuses.
    if (!startThread(threads_[i].handle, serve, &threads_[i])) threads_[i].handle = 0;
  }
}

void* ThreadPool::serve(void* thread) {
  auto* self = static_cast<Thread*>(thread);
  ThreadPool& pool = *self->pool;
  for (;;) {
    const uint32_t seen = self->launched.value();
    if (__atomic_load_n(&pool.stopping_, __ATOMIC_ACQUIRE)) return nullptr;
    pool.work(self - pool.threads_.items);
    self->launched.awaitChange(seen, pool.spinNs_);
  }
}

/// Returns a chunk that is now the caller's to run, or -1.
int64_t ThreadPool::claim(Thread& owner, bool fromFront) {
  uint64_t share = __atomic_load_n(&owner.share, __ATOMIC_RELAXED);
  for (;;) {
    const auto first = static_cast<int64_t>(share % kHighOne), end = static_cast<int64_t>(share / kHighOne);
    if (first == end) return -1;
    const uint64_t rest = fromFront ? share + 1 : share - kHighOne;
    if (__atomic_compare_exchange_n(&owner.share, &share, rest, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      return fromFront ? first : end - 1;
    }
  }
}

void ThreadPool::work(int64_t self) {
  int64_t done = 0;
  for (int64_t i = 0; i < size(); ++i) {
    // The job may be read only after a claim, which keeps its launch from ending.
    for (int64_t chunk; (chunk = claim(threads_[(self + i) % size()], i == 0)) >= 0; ++done) {
      if (__atomic_load_n(&isAbandoned_, __ATOMIC_RELAXED)) continue;
      const Job job = job_;
      runChunk(job, chunk, chunks_, self);
      if (self == 0 && !goesOn(job, (done + 1) * size(), chunks_))
        __atomic_store_n(&isAbandoned_, true, __ATOMIC_RELAXED);
    }
  }
  if (done > 0 && __atomic_sub_fetch(&unfinished_, done, __ATOMIC_ACQ_REL) == 0) finished_.raise();
}

void ThreadPool::run(const Job& job) {
  if (size() == 1 || job.blocks == 1) {
    const int64_t chunks = min(job.blocks, kChunksPerThread);
    for (int64_t chunk = 0; chunk < chunks && goesOn(job, chunk, chunks); ++chunk)
      runChunk(job, chunk, chunks, 0);
    return;
  }
  const uint32_t seen = finished_.value();
  job_ = job;
  __atomic_store_n(&isAbandoned_, false, __ATOMIC_RELAXED);
  chunks_ = min(job.blocks, size() * kChunksPerThread);
  __atomic_store_n(&unfinished_, chunks_, __ATOMIC_RELAXED);
  const int64_t sharers = min<int64_t>(size(), chunks_);
  for (int i = 0; i < sharers; ++i) {
    const uint64_t share = startOfPart(i, chunks_, sharers) + startOfPart(i + 1, chunks_, sharers) * kHighOne;
    __atomic_store_n(&threads_[i].share, share, __ATOMIC_RELEASE);
  }
  for (int i = 1; i < sharers; ++i) threads_[i].launched.raise();
  work(0);
  finished_.awaitChange(seen, spinNs_);
}

}  // namespace kiln::runtime
