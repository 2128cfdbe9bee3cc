// A CUDA GPU as a device. It lives in the primary context, and so beside PyTorch and the CUDA runtime.
#include "lib/runtime/cuda_queue.h"
#include "lib/runtime/shared_state.h"

namespace kiln::runtime {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(Error& error) : error_(error) {}

  ~CudaDevice() {
    if (queue_ == nullptr) return;
    const bool isEntered = enter();
    for (const cuda::Handle event : events_) {
      if (event != nullptr) gpu_->cuEventDestroy(event);
    }
    destroy(queue_);
    if (isEntered) leave();
  }

  bool open(const KilnOptions& options) override {
    ordinal_ = options.device;
    if (!gpu_.acquire(ordinal_, error_)) return false;
    if ((queue_ = create<cuda::Queue>(*gpu_, error_)) == nullptr) return error_.outOfMemory();
    if (!enter()) return false;
    const bool isOpen = queue_->open(options.stream) &&
                        check(gpu_->cuEventCreate(&events_[0], 0), "create an event") &&
                        check(gpu_->cuEventCreate(&events_[1], 0), "create an event");
    leave();
    return isOpen;
  }
  void close() override { destroy(this); }

  bool enter() override { return gpu_->enter(error_); }
  void leave() override { gpu_->leave(); }

  DLDevice identity() const override { return {kDLCUDA, ordinal_}; }
  const format::Header& plan() const override { return gpu_->plan(); }
  Memory weights(int64_t storage) const override { return {gpu_->weights(storage)}; }

  bool allocate(int64_t bytes, Memory& memory) override {
    memory = {};
    if (check(gpu_->cuMemAlloc(&memory.handle, bytes), "allocate GPU memory")) return true;
    error_.message.format(", for {} bytes", bytes);
    return false;
  }
  void release(Memory memory, int64_t) override {
    hasFailed_ |= !queue_->wait();
    gpu_->cuMemFree(memory.handle);
  }

  bool upload(Memory to, const void* from, int64_t bytes) override {
    return queue_->submit() &&
           check(gpu_->cuMemcpyHtoDAsync(to.address(), from, bytes, queue_->stream()), "copy to the GPU");
  }
  bool download(void* to, Memory from, int64_t bytes) override {
    return queue_->submit() &&
           check(gpu_->cuMemcpyDtoHAsync(to, from.address(), bytes, queue_->stream()), "copy from the GPU") &&
           queue_->wait();
  }
  bool copy(Memory to, Memory from, int64_t bytes) override {
    return queue_->addCopy(to.address(), from.address(), bytes);
  }
  bool clear(Memory memory, int64_t bytes) override { return queue_->addClear(memory.address(), bytes); }

  bool launch(const KernelCall& call, int64_t* elapsedNs) override {
    if (elapsedNs == nullptr) return queue_->addLaunch(call);
    float milliseconds = 0;
    const bool isTimed =
        queue_->timeLaunch(call, events_[0], events_[1]) &&
        check(gpu_->cuEventElapsedTime(&milliseconds, events_[0], events_[1]), "time a kernel");
    *elapsedNs = static_cast<int64_t>(milliseconds * 1e6);
    return isTimed;
  }

  bool finish(bool mustWait) override {
    const bool isFinished =
        (mustWait || queue_->ownsStream() ? queue_->wait() : queue_->submit()) && !hasFailed_;
    hasFailed_ = false;
    return isFinished;
  }

 private:
  bool check(int result, const char* action) { return gpu_->check(result, action, error_); }

  Error& error_;
  int ordinal_ = 0;
  Shared<cuda::Gpu> gpu_;
  cuda::Queue* queue_ = nullptr;
  cuda::Handle events_[2] = {};
  bool hasFailed_ = false;  ///< In `release`, which cannot say so.
};

}  // namespace

Device* createDevice(Error& error) { return create<CudaDevice>(error); }

}  // namespace kiln::runtime
