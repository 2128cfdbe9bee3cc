// A libcuda.so.1 for tests, which runs the kernels of an unchanged Kiln module on the host.
//
// It is stricter than a GPU. Work waits in its stream until that is synchronised, every handle and range is
// checked, and a fault is reported on stderr. It says nothing about speed. Its settings:
//   KILN_CUDA_SIM_ARCH     80 for sm_80; by default the newest
//   KILN_CUDA_SIM_VERSION  the driver's, such as 12040
//   KILN_CUDA_SIM_MEMORY   in bytes
#include <cuda.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "lib/support/error.h"
#include "test/cuda_sim/block_runner.h"
#include "test/cuda_sim/host_compiler.h"
#include "test/cuda_sim/memory.h"

using namespace kiln::sim;
using Work = std::vector<std::function<void()>>;

// cuda.h leaves these for the driver to define.
struct CUctx_st {
  int references = 0;
  CUresult stickyError = CUDA_SUCCESS;
};
struct CUfunc_st {
  HostKernel kernel;
  int mostSharedBytes = 48 << 10;
};
struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};
struct CUstream_st {
  Work queued, captured;
  bool isCapturing = false;
};
struct CUevent_st {
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};
struct CUgraph_st {
  Work work;
};
struct CUgraphExec_st {
  Work work;
};

namespace {

struct Failure {
  CUresult result;
};

struct Machine {
  std::mutex mutex;
  CUctx_st context;
  std::map<const void*, std::shared_ptr<void>> objects;
  std::map<CUdeviceptr, GuardedMemory*, std::greater<>> allocations;
  int64_t allocatedBytes = 0, graphLaunches = 0;
  int mostSharedBytes = 0;
};
Machine& machine = *new Machine;  // Outlives the contexts that a program destroys as it exits.
thread_local int pushedContexts = 0;

int64_t setting(const char* name, int64_t byDefault) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoll(text) : byDefault;
}
int architecture() { return static_cast<int>(setting("KILN_CUDA_SIM_ARCH", 121)); }

int sharedBytesOf(int architecture) {
  const bool isDataCenter = architecture == 90 || architecture / 10 == 10 || architecture == 110;
  return (architecture == 75                         ? 64
          : architecture == 80 || architecture == 87 ? 163
          : isDataCenter                             ? 227
                                                     : 99)
         << 10;
}

void require(bool condition, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Failure{result};
}

CUresult anywhere(const std::function<void()>& action) {
  const std::scoped_lock lock(machine.mutex);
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

CUresult inContext(const std::function<void()>& action) {
  return pushedContexts > 0 ? anywhere(action) : CUDA_ERROR_INVALID_CONTEXT;
}

template <typename T, typename... Args>
T* make(Args&&... args) {
  const auto object = std::make_shared<T>(std::forward<Args>(args)...);
  machine.objects[object.get()] = object;
  return object.get();
}

template <typename T>
T& live(T* handle) {
  require(machine.objects.contains(handle), CUDA_ERROR_INVALID_HANDLE);
  return *handle;
}

CUresult release(const void* handle) {
  return inContext([&] { require(machine.objects.erase(handle) == 1, CUDA_ERROR_INVALID_HANDLE); });
}

void* checkedRange(CUdeviceptr address, size_t bytes) {
  const auto found = machine.allocations.lower_bound(address);
  require(found != machine.allocations.end() && address + bytes <= found->first + found->second->size());
  return reinterpret_cast<void*>(address);
}

void enqueue(CUstream stream, std::function<void()> work) {
  require(machine.context.stickyError == CUDA_SUCCESS, machine.context.stickyError);
  (live(stream).isCapturing ? stream->captured : stream->queued).push_back(std::move(work));
}

void drain(CUstream stream) {
  require(!live(stream).isCapturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  for (const auto& work : std::exchange(stream->queued, {})) {
    if (machine.context.stickyError == CUDA_SUCCESS) work();
  }
  require(machine.context.stickyError == CUDA_SUCCESS, machine.context.stickyError);
}

void runKernel(const HostKernel& kernel, std::vector<uint64_t> values, Grid grid) {
  std::vector<void*> parameters;
  for (uint64_t& value : values) parameters.push_back(&value);
  const std::string fault = runGrid(kernel.entry, parameters.data(), grid);
  if (fault.empty()) return;
  fmt::print(stderr, "CUDA test driver: in {}, {}\n", kernel.name, fault);
  machine.context.stickyError = CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

// For tests.
extern "C" int64_t kilnSimLiveObjects() {
  return std::ssize(machine.objects) + machine.context.references + pushedContexts;
}
extern "C" int64_t kilnSimGraphLaunches() { return machine.graphLaunches; }

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuDriverGetVersion(int* version) {
  return anywhere([&] { *version = static_cast<int>(setting("KILN_CUDA_SIM_VERSION", CUDA_VERSION)); });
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
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = machine.mostSharedBytes; break;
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

CUresult cuModuleLoadData(CUmodule* module, const void* bytes) {
  return inContext([&] {
    const HostImage image = compileForHost(bytes);
    require(image.architecture <= architecture() &&
                (!image.isCubin || image.architecture / 10 == architecture() / 10),
            CUDA_ERROR_NO_BINARY_FOR_GPU);
    // A machine that nobody chose has the shared memory of the one that the module was made for.
    machine.mostSharedBytes =
        sharedBytesOf(static_cast<int>(setting("KILN_CUDA_SIM_ARCH", image.architecture)));
    *module = make<CUmod_st>();
    for (const auto& [name, kernel] : image.kernels) (*module)->functions[name] = {kernel};
  });
}

CUresult cuModuleUnload(CUmodule module) { return release(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return inContext([&] {
    require(live(module).functions.contains(name), CUDA_ERROR_NOT_FOUND);
    *function = &module->functions.at(name);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return inContext([&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= machine.mostSharedBytes);
    function->mostSharedBytes = value;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return inContext([&] {
    require(bytes > 0);
    require(machine.allocatedBytes + bytes <= setting("KILN_CUDA_SIM_MEMORY", int64_t{16} << 30),
            CUDA_ERROR_OUT_OF_MEMORY);
    auto* memory = make<GuardedMemory>(bytes, 256);
    memory->poison();
    machine.allocations[*address = reinterpret_cast<CUdeviceptr>(memory->data())] = memory;
    machine.allocatedBytes += static_cast<int64_t>(bytes);
  });
}

// Work that is still queued and uses the memory will fault.
CUresult cuMemFree(CUdeviceptr address) {
  return inContext([&] {
    const auto allocation = machine.allocations.extract(address);
    require(!allocation.empty());
    machine.allocatedBytes -= static_cast<int64_t>(allocation.mapped()->size());
    machine.objects.erase(allocation.mapped());
  });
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
  return inContext([&] {
    require(to + bytes <= from || from + bytes <= to);
    enqueue(stream, [=, target = checkedRange(to, bytes), source = checkedRange(from, bytes)] {
      std::memcpy(target, source, bytes);
    });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return inContext(
      [&] { enqueue(stream, [=, target = checkedRange(to, bytes)] { std::memset(target, value, bytes); }); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream,
                        void** parameters, void** extra) {
  return inContext([&] {
    constexpr unsigned kMostThreads = 1024, kMostParameterBytes = 4096;
    const HostKernel& kernel = function->kernel;
    require(gridY == 1 && gridZ == 1 && blockY == 1 && blockZ == 1 && extra == nullptr,
            CUDA_ERROR_NOT_SUPPORTED);
    require(gridX > 0 && gridX <= INT32_MAX && blockX > 0 &&
            blockX <= std::min(kernel.mostThreads, kMostThreads));
    require(sharedBytes <= function->mostSharedBytes &&
            kernel.entry.parameterCount * sizeof(uint64_t) <= kMostParameterBytes);
    std::vector<uint64_t> values;
    for (int i = 0; i < kernel.entry.parameterCount; ++i)
      values.push_back(*static_cast<const uint64_t*>(parameters[i]));
    enqueue(stream, [=] { runKernel(kernel, values, {gridX, blockX, sharedBytes}); });
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return inContext([&] { *stream = make<CUstream_st>(); });
}
CUresult cuStreamDestroy(CUstream stream) { return release(stream); }
CUresult cuStreamSynchronize(CUstream stream) {
  return inContext([&] { drain(stream); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return inContext([&] {
    *status = live(stream).isCapturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return inContext(
      [&] { require(!std::exchange(live(stream).isCapturing, true), CUDA_ERROR_ILLEGAL_STATE); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return inContext([&] {
    require(std::exchange(live(stream).isCapturing, false), CUDA_ERROR_ILLEGAL_STATE);
    (*graph = make<CUgraph_st>())->work = std::exchange(stream->captured, {});
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return inContext([&] { (*executable = make<CUgraphExec_st>())->work = live(graph).work; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return inContext([&] {
    require(!live(stream).isCapturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    for (const auto& work : live(executable).work) enqueue(stream, work);
    ++machine.graphLaunches;
  });
}

CUresult cuGraphDestroy(CUgraph graph) { return release(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return release(executable); }

CUresult cuEventCreate(CUevent* event, unsigned) {
  return inContext([&] { *event = make<CUevent_st>(); });
}
CUresult cuEventDestroy(CUevent event) { return release(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return inContext([&] {
    live(event).time = std::make_shared<std::chrono::steady_clock::time_point>();
    enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return inContext([&] {
    for (CUevent event : {start, end})
      require(live(event).time && event->time->time_since_epoch().count() != 0, CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
