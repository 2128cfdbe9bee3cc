// An OpenCL device as a device. A tensor on it is a cl_mem and a byte offset.
#include "lib/runtime/device.h"
#include "lib/runtime/opencl_gpu.h"
#include "lib/runtime/payload.h"
#include "lib/runtime/shared_state.h"

namespace kiln::runtime {
namespace {

using namespace opencl;

constexpr int64_t kChannels = 4;

Handle bufferOf(Memory memory) { return reinterpret_cast<Handle>(memory.handle); }

/// Turns the halves that fill the first half of `floats` into floats, from the last.
void widenHalves(Span<float> floats) {
  for (int64_t i = floats.count; i-- > 0;) {
    uint16_t half = 0;
    memcpy(&half, reinterpret_cast<const char*>(floats.items) + i * sizeof(half), sizeof(half));
    const uint32_t shifted = (half & 0x7fffU) << 13;
    const bool isFinite = (half & 0x7c00) != 0x7c00;
    // The factor makes up for the difference in the exponents' biases.
    const float size = isFinite ? __builtin_bit_cast(float, shifted) * 0x1p112F
                                : __builtin_bit_cast(float, shifted | 0x7f800000);
    floats[i] = (half & 0x8000) != 0 ? -size : size;
  }
}

class OpenClDevice final : public Device {
 public:
  explicit OpenClDevice(Error& error) : error_(error) {}

  ~OpenClDevice() {
    for (const Handle kernel : kernels_) {
      if (kernel != nullptr) cl_.clReleaseKernel(kernel);
    }
    for (const Handle texture : textures_) {
      if (texture != nullptr) cl_.clReleaseMemObject(texture);
    }
    if (queue_ != nullptr) cl_.clReleaseCommandQueue(queue_);
  }

  bool open(const KilnOptions& options) override {
    ordinal_ = options.device;
    ownsQueue_ = options.stream == nullptr;
    Gpu::Key key{};
    return loadDriver(cl_, error_) &&
           (ownsQueue_ ? findDevice(options, key) : adoptQueue(options.stream, key)) &&
           gpu_.acquire(key, error_, &cl_, options.cache_folder) && (!ownsQueue_ || createQueue()) &&
           createKernels() && createTextures();
  }
  void close() override { destroy(this); }
  bool enter() override { return true; }

  DLDevice identity() const override { return {kDLOpenCL, ordinal_}; }
  Memory weights(int64_t storage) const override {
    return {reinterpret_cast<uintptr_t>(gpu_->weights()), view(plan().storages)[storage].where};
  }

  Memory texture(int64_t index) const override {
    return {reinterpret_cast<uintptr_t>(textures_[index] != nullptr ? textures_[index]
                                                                    : gpu_->weightTexture(index))};
  }
  int64_t scratchBytes() const override {
    int64_t bytes = 0;
    for (const auto [width, height, bytesPerChannel, contents] : view(payload().textures))
      bytes += contents < 0 ? width * height * kChannels * bytesPerChannel : 0;
    return bytes;
  }

  bool allocate(int64_t bytes, Memory& memory) override {
    memory = {reinterpret_cast<uintptr_t>(gpu_->createBuffer(bytes, nullptr, error_))};
    return memory.handle != 0;
  }
  void release(Memory memory, int64_t) override { cl_.clReleaseMemObject(bufferOf(memory)); }

  bool upload(Memory to, const void* from, int64_t bytes) override {
    return ok(cl_.clEnqueueWriteBuffer(queue_, bufferOf(to), 0, to.offset, bytes, from, 0, nullptr, nullptr),
              "copy to the device");
  }
  bool download(void* to, Memory from, int64_t bytes) override {
    return ok(cl_.clEnqueueReadBuffer(queue_, bufferOf(from), 1, from.offset, bytes, to, 0, nullptr, nullptr),
              "copy from the device");
  }
  bool downloadTexture(void* to, int64_t index, int64_t texelsInRow, int64_t bytes) override {
    const int64_t rowBytes = texelsInRow * kChannels * sizeof(float);
    Array<float> floats;
    if (!floats.allocate(roundUp(bytes, rowBytes) / sizeof(float))) return error_.outOfMemory();
    const size_t origin[3] = {}, region[3] = {static_cast<size_t>(texelsInRow),
                                              static_cast<size_t>(roundUp(bytes, rowBytes) / rowBytes), 1};
    if (!ok(cl_.clEnqueueReadImage(queue_, bufferOf(texture(index)), 1, origin, region, 0, 0, floats.items, 0,
                                   nullptr, nullptr),
            "read an image"))
      return false;
    if (view(payload().textures)[index].bytesPerChannel == 2) widenHalves(floats);
    memcpy(to, floats.items, bytes);
    return true;
  }
  bool copy(Memory to, Memory from, int64_t bytes) override {
    return ok(cl_.clEnqueueCopyBuffer(queue_, bufferOf(from), bufferOf(to), from.offset, to.offset, bytes, 0,
                                      nullptr, nullptr),
              "copy a buffer");
  }
  bool clear(Memory memory, int64_t bytes) override {
    const char zero = 0;
    return ok(cl_.clEnqueueFillBuffer(queue_, bufferOf(memory), &zero, 1, memory.offset, bytes, 0, nullptr,
                                      nullptr),
              "clear a buffer");
  }

  bool launch(const KernelCall& call, int64_t* elapsedNs) override {
    if (!setArguments(call)) return false;
    if (elapsedNs == nullptr) return enqueue(call, nullptr);
    Handle event = nullptr;
    if (!finish(true)) return false;
    const int64_t start = nanoseconds();
    if (!enqueue(call, &event)) return false;
    const bool isFinished = finish(true);
    *elapsedNs = nanoseconds() - start;  // Stands for a queue of the caller's that keeps no times.
    int64_t first = 0, last = 0;
    if (cl_.clGetEventProfilingInfo(event, kCommandStart, sizeof(first), &first, nullptr) == 0 &&
        cl_.clGetEventProfilingInfo(event, kCommandEnd, sizeof(last), &last, nullptr) == 0) {
      *elapsedNs = last - first;
    }
    cl_.clReleaseEvent(event);
    return isFinished;
  }

  bool finish(bool mustWait) override {
    return ok(mustWait || ownsQueue_ ? cl_.clFinish(queue_) : cl_.clFlush(queue_),
              "finish the device's work");
  }

 private:
  bool ok(int result, const char* action) { return check(result, action, error_); }

  bool findDevice(const KilnOptions& options, Gpu::Key& key) {
    constexpr unsigned kMost = 64;
    Handle found[kMost];
    unsigned count = 0;
    if (cl_.clGetPlatformIDs(kMost, found, &count) != 0 || count == 0) {
      return error_.fail(KILN_UNAVAILABLE, "there is no OpenCL platform; install the device's OpenCL driver");
    }
    if (static_cast<unsigned>(options.platform) >= min(count, kMost)) {
      return error_.fail(KILN_UNAVAILABLE, "there is no OpenCL platform {}, only 0 to {}", options.platform,
                         count - 1);
    }
    if (cl_.clGetDeviceIDs(found[options.platform], kAnyDevice, kMost, found, &count) != 0 ||
        static_cast<unsigned>(options.device) >= min(count, kMost)) {
      return error_.fail(KILN_UNAVAILABLE, "OpenCL platform {} has no device {}", options.platform,
                         options.device);
    }
    key.device = found[options.device];
    return true;
  }

  bool adoptQueue(Handle queue, Gpu::Key& key) {
    const auto query = [&](unsigned which, auto& value) {
      return ok(cl_.clGetCommandQueueInfo(queue, which, sizeof(value), &value, nullptr),
                "use the given queue");
    };
    uint64_t properties = 0;
    if (!query(kQueueDevice, key.device) || !query(kQueueContext, key.context) ||
        !query(kQueueProperties, properties))
      return false;
    if ((properties & kOutOfOrder) != 0)
      return error_.refuse("the given queue runs out of order; pass an in-order one");
    cl_.clRetainCommandQueue(queue_ = queue);
    return true;
  }

  bool createQueue() {
    int result = 0;
    queue_ = cl_.clCreateCommandQueue(gpu_->context(), gpu_->device(), kProfiling, &result);
    return ok(result, "create a queue");
  }

  bool createTextures() {
    if (!textures_.allocate(payload().textures.count)) return error_.outOfMemory();
    for (int64_t i = 0; i < textures_.count; ++i) {
      const format::Texture& texture = view(payload().textures)[i];
      if (texture.contents < 0 && (textures_[i] = gpu_->createImage(texture, error_)) == nullptr)
        return false;
    }
    return true;
  }

  /// Each context has kernel objects of its own, since they hold their arguments.
  bool createKernels() {
    if (!kernels_.allocate(payload().kernels.count)) return error_.outOfMemory();
    for (int64_t image = 0; image < payload().images.count; ++image) {
      for (const int32_t index : view(view(payload().images)[image].kernels)) {
        int result = 0;
        kernels_[index] = cl_.clCreateKernel(gpu_->program(image), nameOf(index), &result);
        if (!ok(result, "create a kernel")) return false;
      }
    }
    for (const format::Launch& step : view(payload().launches)) {
      if (!checkLimits(step)) return false;
    }
    return true;
  }

  bool checkLimits(const format::Launch& step) {
    const auto property = [&](unsigned which) {
      int64_t value = 0;
      cl_.clGetKernelWorkGroupInfo(kernels_[step.kernel], gpu_->device(), which, sizeof(value), &value,
                                   nullptr);
      return value;
    };
    const auto fits = [&](int64_t needed, int64_t most, const char* what) {
      return needed <= most ||
             error_.fail(KILN_UNAVAILABLE, "kernel {} needs {} {}, and this device allows {}",
                         nameOf(step.kernel), needed, what, most);
    };
    return fits(threadsOf(step.kernel), property(kKernelGroupSize), "work-items in a group") &&
           fits(property(kKernelLocalBytes), gpu_->property(kLocalBytes), "bytes of local memory") &&
           fits(step.buffers.count * 16 + step.scalarCells.count * 8, gpu_->property(kParameterBytes),
                "bytes of arguments");
  }

  bool setArguments(const KernelCall& call) {
    unsigned next = 0;
    const auto set = [&](const auto& value) {
      return ok(cl_.clSetKernelArg(kernels_[call.kernel], next++, sizeof(value), &value), "pass an argument");
    };
    for (const Memory buffer : call.buffers) {
      if (!set(buffer.handle) || !set(buffer.offset)) return false;
    }
    for (const int64_t scalar : call.scalars) {
      if (!set(scalar)) return false;
    }
    return true;
  }

  bool enqueue(const KernelCall& call, Handle* event) {
    const size_t group = threadsOf(call.kernel), all = group * call.blocks;
    return ok(cl_.clEnqueueNDRangeKernel(queue_, kernels_[call.kernel], 1, nullptr, &all, &group, 0, nullptr,
                                         event),
              "launch a kernel");
  }

  static const char* nameOf(int32_t kernel) { return textOf(view(payload().kernels)[kernel].name); }
  static int64_t threadsOf(int32_t kernel) { return view(payload().kernels)[kernel].threadsPerBlock; }

  Error& error_;
  Driver cl_{};
  Shared<Gpu> gpu_;
  int ordinal_ = 0;
  Handle queue_ = nullptr;
  bool ownsQueue_ = false;
  Array<Handle> kernels_, textures_;
};

}  // namespace

Device* createDevice(Error& error) { return create<OpenClDevice>(error); }

}  // namespace kiln::runtime
