#include "lib/runtime/thread_pool.h"

#include "lib/runtime/shared_state.h"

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
  if (__atomic_load_n(&sleepers_, __ATOMIC_SEQ_CST) != 0) wakeSleepers(&value_);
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
  while (__atomic_load_n(&value_, __ATOMIC_SEQ_CST) == seen) sleepWhileEqual(&value_, seen);
  __atomic_sub_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
}

struct ThreadPool::Lane {
  Array<Share> shares;
  Lane* next = nullptr;
  bool isTaken = true, isAbandoned = false;

  Job job{};
  int64_t chunks = 0;
  Padding padding{};
  int64_t unfinished = 0;
  Signal finished;
};

ThreadPool::~ThreadPool() {
  if (process_ == processId()) {
    __atomic_store_n(&stopping_, true, __ATOMIC_RELEASE);
    for (Worker& worker : workers_) {
      worker.launched.raise();
      if (worker.handle != 0) joinThread(worker.handle);
    }
  }
  while (Lane* lane = lanes_) {
    lanes_ = lane->next;
    destroy(lane);
  }
}

bool ThreadPool::configure(int threads) {
  // With more threads than cores, a spinning thread takes the core from the one that it waits for.
  spinNs_ = threads <= usableThreads() ? kSpinNs : 0;
  return workers_.allocate(threads);
}

void ThreadPool::ensureWorkers() {
  if (size() == 1 || __atomic_load_n(&process_, __ATOMIC_ACQUIRE) == processId()) return;
  const Lock lock(lock_);
  if (process_ == processId()) return;
  // A forked child has none of its parent's threads, which may have been in the middle of launches.
  callers_ = 0;
  for (Lane* lane = lanes_; lane != nullptr; lane = lane->next) {
    for (Share& share : lane->shares) share.chunks = 0;
    lane->isTaken = false;
    lane->finished = {};
  }
  for (int i = 1; i < size(); ++i) {
    workers_[i] = {.pool = this};
    // The others take over the share of a worker that the system refuses.
    if (!startThread(workers_[i].handle, i, serve, &workers_[i])) workers_[i].handle = 0;
  }
  __atomic_store_n(&process_, processId(), __ATOMIC_RELEASE);
}

ThreadPool::Lane* ThreadPool::addLane() {
  auto* lane = create<Lane>();
  if (lane == nullptr || !lane->shares.allocate(size())) {
    destroy(lane);
    return nullptr;
  }
  const Lock lock(lock_);
  lane->next = lanes_;
  __atomic_store_n(&lanes_, lane, __ATOMIC_RELEASE);
  return lane;
}

ThreadPool::Lane* ThreadPool::enter() {
  ensureWorkers();
  Lane* lane = firstLane();
  while (lane != nullptr && __atomic_exchange_n(&lane->isTaken, true, __ATOMIC_ACQUIRE)) lane = lane->next;
  if (lane == nullptr) lane = addLane();
  if (lane != nullptr) __atomic_add_fetch(&callers_, 1, __ATOMIC_RELAXED);
  return lane;
}

void ThreadPool::leave(Lane& lane) {
  __atomic_sub_fetch(&callers_, 1, __ATOMIC_RELAXED);
  __atomic_store_n(&lane.isTaken, false, __ATOMIC_RELEASE);
}

void* ThreadPool::serve(void* worker) {
  auto* self = static_cast<Worker*>(worker);
  const ThreadPool& pool = *self->pool;
  for (;;) {
    const uint32_t seen = self->launched.value();
    if (__atomic_load_n(&pool.stopping_, __ATOMIC_ACQUIRE)) return nullptr;
    for (Lane* lane = pool.firstLane(); lane != nullptr; lane = lane->next)
      pool.work(*lane, self - pool.workers_.items);
    self->launched.awaitChange(seen, pool.spinNs_);
  }
}

/// Returns a chunk that is now the caller's to run, or -1.
int64_t ThreadPool::claim(Share& share, bool fromFront) {
  uint64_t chunks = __atomic_load_n(&share.chunks, __ATOMIC_RELAXED);
  for (;;) {
    const auto first = static_cast<int64_t>(chunks % kHighOne), end = static_cast<int64_t>(chunks / kHighOne);
    if (first == end) return -1;
    const uint64_t rest = fromFront ? chunks + 1 : chunks - kHighOne;
    if (__atomic_compare_exchange_n(&share.chunks, &chunks, rest, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      return fromFront ? first : end - 1;
    }
  }
}

void ThreadPool::work(Lane& lane, int64_t self) const {
  int64_t done = 0;
  for (int64_t i = 0; i < size(); ++i) {
    // The job may be read only after a claim, which keeps its launch from ending.
    for (int64_t chunk; (chunk = claim(lane.shares[(self + i) % size()], i == 0)) >= 0; ++done) {
      if (__atomic_load_n(&lane.isAbandoned, __ATOMIC_RELAXED)) continue;
      const Job job = lane.job;
      runChunk(job, chunk, lane.chunks, self);
      if (self == 0 && !goesOn(job, (done + 1) * size(), lane.chunks))
        __atomic_store_n(&lane.isAbandoned, true, __ATOMIC_RELAXED);
    }
  }
  if (done > 0 && __atomic_sub_fetch(&lane.unfinished, done, __ATOMIC_ACQ_REL) == 0) lane.finished.raise();
}

void ThreadPool::run(Lane& lane, const Job& job) {
  const int64_t otherCallers = __atomic_load_n(&callers_, __ATOMIC_RELAXED) - 1;
  const int64_t sharers = min(size() - otherCallers, job.blocks);
  if (sharers <= 1) {
    const int64_t chunks = min(job.blocks, kChunksPerThread);
    for (int64_t chunk = 0; chunk < chunks && goesOn(job, chunk, chunks); ++chunk)
      runChunk(job, chunk, chunks, 0);
    return;
  }
  const uint32_t seen = lane.finished.value();
  const int64_t chunks = min(job.blocks, sharers * kChunksPerThread);
  lane.job = job;
  lane.chunks = chunks;
  __atomic_store_n(&lane.isAbandoned, false, __ATOMIC_RELAXED);
  __atomic_store_n(&lane.unfinished, chunks, __ATOMIC_RELAXED);
  for (int i = 0; i < sharers; ++i) {
    const uint64_t share = startOfPart(i, chunks, sharers) + startOfPart(i + 1, chunks, sharers) * kHighOne;
    __atomic_store_n(&lane.shares[i].chunks, share, __ATOMIC_RELEASE);
  }
  for (int i = 1; i < sharers; ++i) workers_[i].launched.raise();
  work(lane, 0);
  lane.finished.awaitChange(seen, spinNs_);
}

}  // namespace kiln::runtime
