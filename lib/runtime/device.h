// What the runtime needs of a device. A module links exactly one implementation.
#pragma once

#include "lib/runtime/payload.h"
#include "lib/runtime/progress.h"

namespace kiln::runtime {

/// A place in the device's memory. The handle is an address, or an OpenCL buffer.
struct Memory {
  uintptr_t handle = 0;
  int64_t offset = 0;

  Memory operator+(int64_t bytes) const { return {handle, offset + bytes}; }
  uintptr_t address() const { return handle + offset; }
};

struct KernelCall {
  int32_t kernel;
  Span<Memory> buffers;
  Span<int64_t> scalars;
  int64_t blocks, sharedBytes;
  Progress* progress = nullptr;  ///< For a device that can stop in the middle of a kernel.
};

/// Work runs in the order in which it is given. Sizes are positive. Failures go to the context's Error.
class Device {
 public:
  virtual bool open(const KilnOptions& options) = 0;
  /// Destroys the device, whether or not it opened.
  virtual void close() = 0;

  /// Every call below comes between these two.
  virtual bool enter() = 0;
  virtual void leave() {}

  virtual DLDevice identity() const = 0;
  virtual int threads() const { return 1; }
  virtual int64_t scratchBytes() const { return 0; }
  /// The variant that it runs. The GPUs of one process may differ in that.
  virtual const format::Header& plan() const { return payload(); }
  /// Of one of the plan's storages that lie in the weights.
  virtual Memory weights(int64_t storage) const = 0;
  /// One of the payload's textures.
  virtual Memory texture(int64_t /*index*/) const { return {}; }
  /// The first `bytes` of a texture's top left corner as floats, row after row. Waits for the result.
  virtual bool downloadTexture(void* /*to*/, int64_t /*index*/, int64_t /*texelsInRow*/, int64_t /*bytes*/) {
    return false;
  }

  virtual bool allocate(int64_t bytes, Memory& memory) = 0;
  /// Work that was given earlier may still use the memory.
  virtual void release(Memory memory, int64_t bytes) = 0;

  virtual bool upload(Memory to, const void* from, int64_t bytes) = 0;
  /// Waits for the result.
  virtual bool download(void* to, Memory from, int64_t bytes) = 0;
  virtual bool copy(Memory to, Memory from, int64_t bytes) = 0;
  virtual bool clear(Memory memory, int64_t bytes) = 0;
  /// With `elapsedNs`, waits for the kernel and reports its time.
  virtual bool launch(const KernelCall& call, int64_t* elapsedNs) = 0;
  /// Ends a run. Work on a stream of the caller's may stay queued, unless `mustWait`.
  virtual bool finish(bool mustWait) = 0;

 protected:
  ~Device() = default;
};

/// Null if the host is out of memory.
Device* createDevice(Error& error);

}  // namespace kiln::runtime
