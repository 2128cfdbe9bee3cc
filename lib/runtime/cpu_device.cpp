// The CPU as a device: kernels are functions in the module, and weights are used where they are mapped.
#include "lib/runtime/device.h"
#include "lib/runtime/payload.h"
#include "lib/runtime/shared_state.h"
#include "lib/runtime/thread_pool.h"
#include "lib/runtime/weights.h"

namespace kiln::runtime {
namespace {

constexpr int kMostThreads = 4096;
constexpr int64_t kPage = 4096;

void* pointerTo(Memory memory) { return reinterpret_cast<void*>(memory.address()); }

struct GroupsPool : ThreadPool {
  struct Key {
    int64_t group;
    const Device* soleUser;  ///< Where there is no group.
    int threads;
    bool operator==(const Key&) const = default;
  };

  bool open(Key key, Error& error) { return configure(key.threads) || error.outOfMemory(); }
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(Error& error) : error_(error) {}
  ~CpuDevice() { unmapMemory(pointerTo(scratch_), scratchBytes()); }

  bool open(const KilnOptions& options) override {
    if (options.threads < 0 || options.threads > kMostThreads) {
      return error_.refuse("cannot run on {} threads; ask for 1 to {}", options.threads, kMostThreads);
    }
    preferHugePages(hostWeights().items, hostWeights().count);
    const int threads = options.threads > 0 ? options.threads : min(usableCores(), kMostThreads);
    if (!pool_.acquire({options.thread_group, options.thread_group == 0 ? this : nullptr, threads}, error_))
      return false;
    return args_.allocate(payload().mostArguments) || error_.outOfMemory();
  }
  void close() override { destroy(this); }

  bool enter() override { return (lane_ = pool_->enter()) != nullptr || error_.outOfMemory(); }
  void leave() override { pool_->leave(*lane_); }

  DLDevice identity() const override { return {kDLCPU, 0}; }
  int threads() const override { return pool_ ? pool_->size() : 0; }
  int64_t scratchBytes() const override { return scratchStride_ * threads(); }
  Memory weights(int64_t storage) const override {
    return {reinterpret_cast<uintptr_t>(hostWeights().items), view(plan().storages)[storage].where};
  }

  bool allocate(int64_t bytes, Memory& memory) override {
    memory = {reinterpret_cast<uintptr_t>(mapMemory(bytes))};
    return memory.handle != 0 || error_.fail(KILN_OUT_OF_MEMORY, "cannot allocate {} bytes", bytes);
  }
  void release(Memory memory, int64_t bytes) override { unmapMemory(pointerTo(memory), bytes); }

  bool upload(Memory to, const void* from, int64_t bytes) override {
    memcpy(pointerTo(to), from, bytes);
    return true;
  }
  bool download(void* to, Memory from, int64_t bytes) override {
    memcpy(to, pointerTo(from), bytes);
    return true;
  }
  bool copy(Memory to, Memory from, int64_t bytes) override { return upload(to, pointerTo(from), bytes); }
  bool clear(Memory memory, int64_t bytes) override {
    memset(pointerTo(memory), 0, bytes);
    return true;
  }

  bool launch(const KernelCall& call, int64_t* elapsedNs) override {
    if (call.sharedBytes > scratchStride_ && !growScratch(call.sharedBytes)) return false;
    int64_t* next = args_.items;
    for (const Memory buffer : call.buffers) *next++ = static_cast<int64_t>(buffer.address());
    for (const int64_t scalar : call.scalars) *next++ = scalar;
    const format::Kernel& kernel = view(payload().kernels)[call.kernel];
    const uintptr_t code = reinterpret_cast<uintptr_t>(kiln_code_origin) + kernel.position;
    const auto goesOn = [](void* progress, double done) {
      return static_cast<Progress*>(progress)->goesOn(done);
    };
    const int64_t start = elapsedNs != nullptr ? nanoseconds() : 0;
    pool_->run(*lane_, {reinterpret_cast<decltype(Job::kernel)>(code), args_.items, call.blocks,
                        static_cast<char*>(pointerTo(scratch_)), scratchStride_, kernel.flushesDenormals != 0,
                        goesOn, call.progress});
    if (elapsedNs != nullptr) *elapsedNs = nanoseconds() - start;
    return true;
  }
  bool finish(bool) override { return true; }

 private:
  bool growScratch(int64_t bytesPerThread) {
    release(scratch_, scratchBytes());
    scratchStride_ = roundUp(bytesPerThread, kPage);
    if (allocate(scratchBytes(), scratch_)) return true;
    scratchStride_ = 0;
    return false;
  }

  Error& error_;
  Shared<GroupsPool> pool_;
  ThreadPool::Lane* lane_ = nullptr;
  Array<int64_t> args_;
  Memory scratch_;
  int64_t scratchStride_ = 0;
};

}  // namespace

Device* createDevice(Error& error) { return create<CpuDevice>(error); }

}  // namespace kiln::runtime
