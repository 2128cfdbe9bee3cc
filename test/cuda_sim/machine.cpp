// The test driver's device, context and memory.
#include "test/cuda_sim/machine.h"

#include <cstring>
#include <mutex>

#include "lib/support/error.h"

namespace kiln::sim {
namespace {

struct Failure {
  CUresult result;
};

std::mutex mutex;
thread_local int pushedContexts = 0;

CUresult anywhere(const std::function<void()>& action) {
  const std::scoped_lock lock(mutex);
  try {
    action();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    return failure.result;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    fmt::print(stderr, "CUDA test driver: {}\n", error.what());
    return CUDA_ERROR_UNKNOWN;
  }
}

void* checkedRange(CUdeviceptr address, size_t bytes) {
  require(machine.memory.rangeAt(address).holds(address, bytes));
  return reinterpret_cast<void*>(address);
}

}  // namespace

Machine& machine = *new Machine;  // Outlives the contexts that a program destroys as it exits.

int64_t setting(const char* name, int64_t byDefault) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoll(text) : byDefault;
}
int architecture() { return static_cast<int>(setting("KILN_CUDA_SIM_ARCH", 121)); }
int driverVersion() { return static_cast<int>(setting("KILN_CUDA_SIM_VERSION", CUDA_VERSION)); }

int sharedBytesOr(int architecture) {
  const int64_t gpu = setting("KILN_CUDA_SIM_ARCH", architecture);
  const bool isDataCenter = gpu == 90 || gpu / 10 == 10 || gpu == 110;
  return (gpu == 75 ? 64 : gpu == 80 || gpu == 87 ? 163 : isDataCenter ? 227 : 99) << 10;
}

Work copyOf(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  require(to + bytes <= from || from + bytes <= to);
  return [=, target = checkedRange(to, bytes), source = checkedRange(from, bytes)] {
    std::memcpy(target, source, bytes);
  };
}

Work fillOf(CUdeviceptr to, unsigned char value, size_t bytes) {
  return [=, target = checkedRange(to, bytes)] { std::memset(target, value, bytes); };
}

void require(bool condition, CUresult result) {
  if (!condition) throw Failure{result};
}

CUresult inContext(const std::function<void()>& action) {
  return pushedContexts > 0 ? anywhere(action) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult release(const void* handle) {
  return inContext([&] { require(machine.objects.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

}  // namespace kiln::sim

using namespace kiln::sim;

// For tests.
extern "C" int64_t kilnSimLiveObjects() {
  return std::ssize(machine.objects) + machine.memory.allocationCount() + machine.context.references +
         pushedContexts;
}
extern "C" int64_t kilnSimGraphLaunches() { return machine.graphLaunches; }
extern "C" int64_t kilnSimCaptures() { return machine.captures; }
extern "C" int64_t kilnSimPtxLoads() { return machine.ptxLoads; }

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuDriverGetVersion(int* version) {
  return anywhere([&] { *version = driverVersion(); });
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the test driver refused it";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return anywhere([&] {
    switch (attribute) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture() / 10; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture() % 10; break;
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = sharedBytesOr(kRoomiestGpu); break;
      default: require(false);
    }
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return anywhere([&] { ++(*context = &machine.context)->references; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  return anywhere([] {
    require(machine.context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--machine.context.references == 0) machine.context = {};
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return anywhere([&] {
    require(context == &machine.context && context->references > 0, CUDA_ERROR_INVALID_CONTEXT);
    ++pushedContexts;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return inContext([&] {
    --pushedContexts;
    if (context != nullptr) *context = &machine.context;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return inContext([&] {
    require(bytes > 0);
    require(machine.memory.allocatedBytes() + bytes <= setting("KILN_CUDA_SIM_MEMORY", int64_t{16} << 30),
            CUDA_ERROR_OUT_OF_MEMORY);
    *address = machine.memory.allocate(bytes);
  });
}

// A launch that is still queued and uses the memory will fault.
CUresult cuMemFree(CUdeviceptr address) {
  return inContext([&] { require(machine.memory.release(address)); });
}

// Host memory counts as pinned: a copy reads or writes it only when its turn comes.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return inContext(
      [&] { enqueue(stream, [=, target = checkedRange(to, bytes)] { std::memcpy(target, from, bytes); }); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return inContext(
      [&] { enqueue(stream, [=, source = checkedRange(from, bytes)] { std::memcpy(to, source, bytes); }); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return inContext([&] { enqueue(stream, copyOf(to, from, bytes)); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return inContext([&] { enqueue(stream, fillOf(to, value, bytes)); });
}
