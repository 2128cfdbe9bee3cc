#include "lib/runtime/cuda_gpu.h"

#include "lib/runtime/payload.h"
#include "lib/runtime/weights.h"

namespace kiln::runtime::cuda {
namespace {

using format::Image;
using format::ImageFormat;

/// How well an image suits a GPU; 0 if it cannot run there. A cubin runs on later GPUs of its own major
/// version, and PTX on all later ones after the driver has compiled it.
int fitness(const Image& image, int architecture) {
  if (image.architecture > architecture) return 0;
  if (image.format == ImageFormat::Ptx) return image.architecture * 2;
  const bool isFamily = image.architecture / 10 == architecture / 10;
  return image.format == ImageFormat::Cubin && isFamily ? image.architecture * 2 + 1 : 0;
}

}  // namespace

Gpu::~Gpu() {
  if (context_ == nullptr) return;
  if (cuCtxPushCurrent(context_) == 0) {
    if (weights_ != 0) cuMemFree(weights_);
    for (const Handle module : modules_) {
      if (module != nullptr) cuModuleUnload(module);
    }
    leave();
  }
  cuDevicePrimaryCtxRelease(device_);
}

bool Gpu::open(int ordinal, Error& error) {
  if (!loadDriver(error)) return false;
  if (cuDeviceGet(&device_, ordinal) != 0)
    return error.fail(KILN_UNAVAILABLE, "there is no CUDA device {}", ordinal);
  if (!check(cuDevicePrimaryCtxRetain(&context_, device_), "create a CUDA context", error) || !enter(error))
    return false;
  const bool isReady = loadKernels(error) && uploadWeights(error);
  leave();
  return isReady;
}

bool Gpu::check(int result, const char* action, Error& error) const {
  if (result == 0) return true;
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  return error.fail(result == kErrorOutOfMemory ? KILN_OUT_OF_MEMORY : KILN_DEVICE_ERROR,
                    "cannot {}: {} (CUDA error {})", action, reason != nullptr ? reason : "unknown", result);
}

void Gpu::leave() const {
  Handle popped = nullptr;
  cuCtxPopCurrent(&popped);
}

bool Gpu::loadDriver(Error& error) {
  void* library = openLibrary("libcuda.so.1");
  if (library == nullptr) {
    return error.fail(KILN_UNAVAILABLE,
                      "cannot load libcuda.so.1; install NVIDIA's driver, or compile for --target cpu");
  }
  bool isComplete = true;
#define KILN_LOAD(name, suffix, ...) isComplete &= findFunction(library, #name suffix, name);
  KILN_CUDA_FUNCTIONS(KILN_LOAD)
#undef KILN_LOAD
  int version = 0;
  if (cuDriverGetVersion != nullptr) cuDriverGetVersion(&version);
  if (!isComplete || version < kOldestDriver) {
    return error.fail(KILN_UNAVAILABLE,
                      "the NVIDIA driver serves CUDA {}.{}, and the module needs {}.0; update the driver",
                      version / 1000, version % 1000 / 10, kOldestDriver / 1000);
  }
  if (check(cuInit(0), "start the CUDA driver", error)) return true;
  error.status = KILN_UNAVAILABLE;
  return false;
}

int Gpu::attribute(int which) const {
  int value = 0;
  cuDeviceGetAttribute(&value, which, device_);
  return value;
}

bool Gpu::loadKernels(Error& error) {
  const Span<const Image> images = view(payload().images);
  if (!modules_.allocate(images.count) || !kernels_.allocate(payload().kernels.count))
    return error.outOfMemory();
  const int architecture = attribute(kComputeCapabilityMajor) * 10 + attribute(kComputeCapabilityMinor);
  int best = 0;
  for (const Image& image : images) best = max(best, fitness(image, architecture));
  if (best == 0 && kernels_.count > 0) {
    return error.fail(KILN_UNAVAILABLE,
                      "this GPU is sm_{}, and the module needs a later one; compile it with --arch sm_{}",
                      architecture, architecture);
  }
  for (int64_t i = 0; i < images.count; ++i) {
    if (fitness(images[i], architecture) != best) continue;
    const int result = cuModuleLoadData(&modules_[i], textOf(images[i].bytes));
    if (result == kErrorUnsupportedPtx) {
      return error.fail(KILN_UNAVAILABLE,
                        "the driver is too old for the module's PTX; update it, or compile with --arch sm_{}",
                        architecture);
    }
    if (!check(result, "load the kernels", error)) return false;
    for (const int32_t index : view(images[i].kernels)) {
      const char* name = textOf(view(payload().kernels)[index].name);
      // Without this, a block may have only 48 KB. Kernels declare no static shared memory.
      if (!check(cuModuleGetFunction(&kernels_[index], modules_[i], name), "find a kernel", error) ||
          !check(
              cuFuncSetAttribute(kernels_[index], kMostDynamicSharedBytes, attribute(kMostSharedBytesOptIn)),
              "allow a kernel its shared memory", error)) {
        return false;
      }
    }
  }
  return true;
}

bool Gpu::uploadWeights(Error& error) {
  const Span<const char> weights = hostWeights();
  if (weights.count == 0) return true;
  Handle stream = nullptr;
  if (!check(cuMemAlloc(&weights_, weights.count), "allocate GPU memory for the weights", error) ||
      !check(cuStreamCreate(&stream, kStreamNonBlocking), "create a stream", error)) {
    return false;
  }
  const bool isUploaded =
      check(cuMemcpyHtoDAsync(weights_, weights.items, weights.count, stream), "upload the weights", error) &&
      check(cuStreamSynchronize(stream), "upload the weights", error);
  cuStreamDestroy(stream);
  return isUploaded;
}

}  // namespace kiln::runtime::cuda
