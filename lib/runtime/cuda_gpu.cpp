#include "lib/runtime/cuda_gpu.h"

#include "lib/runtime/payload.h"
#include "lib/runtime/weights.h"

namespace kiln::runtime::cuda {
namespace {

using format::Image;
using format::ImageFormat;

/// How well an image suits a GPU; 0 if it cannot run there. A cubin runs on later GPUs of its own major
/// version, unless they are Tegra's, and PTX on all later ones after the driver has compiled it.
int fitness(const Image& image, int architecture) {
  if (image.architecture > architecture) return 0;
  if (image.format == ImageFormat::Ptx) return image.architecture * 2;
  return image.architecture / 10 == architecture / 10 ? image.architecture * 2 + 1 : 0;
}

/// The first of the images that suit a GPU best, among those whose fitness is below `limit`; or null.
const Image* fittestBelow(int limit, int architecture) {
  const Image* best = nullptr;
  for (const Image& image : view(payload().images)) {
    const int own = fitness(image, architecture);
    if (own < limit && own > (best != nullptr ? fitness(*best, architecture) : 0)) best = &image;
  }
  return best;
}

int oldestDriver() {
  int oldest = payload().images.count > 0 ? INT32_MAX : 12000;
  for (const Image& image : view(payload().images)) oldest = min<int>(oldest, image.oldestDriver);
  return oldest;
}

bool refuseDriver(int version, int needed, Error& error) {
  return error.fail(KILN_UNAVAILABLE, "the NVIDIA driver serves CUDA {}.{}, and the module needs {}.{}",
                    version / 1000, version % 1000 / 10, needed / 1000, needed % 1000 / 10);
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
  if (cuDriverGetVersion != nullptr) cuDriverGetVersion(&version_);
  if (!isComplete || version_ < oldestDriver()) {
    refuseDriver(version_, oldestDriver(), error);
    error.message.append(version_ / 1000 == 12 ? "; update the driver, or compile with NVRTC 12"
                                               : "; update the driver");
    return false;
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
  for (const Image* image = fittestBelow(INT32_MAX, architecture); image != nullptr;
       image = fittestBelow(fitness(*image, architecture), architecture)) {
    if (version_ < image->oldestDriver) {
      refuseDriver(version_, image->oldestDriver, error);
      error.message.format(
          " for its PTX, since it has no cubin for this GPU; update the driver, or compile with --arch sm_{}",
          architecture);
      return false;
    }
    const int result = cuModuleLoadData(&modules_[image - images.items], textOf(image->bytes));
    if (result != kErrorNoBinaryForGpu)
      return check(result, "load the kernels", error) && loadImagesLike(*image, error);
  }
  return kernels_.count == 0 ||
         error.fail(KILN_UNAVAILABLE,
                    "this GPU is sm_{}, and the module needs a later one; compile it with --arch sm_{}",
                    architecture, architecture);
}

bool Gpu::loadImagesLike(const Image& first, Error& error) {
  const Span<const Image> images = view(payload().images);
  for (int64_t i = 0; i < images.count; ++i) {
    if (images[i].format != first.format || images[i].architecture != first.architecture) continue;
    if (&images[i] != &first &&
        !check(cuModuleLoadData(&modules_[i], textOf(images[i].bytes)), "load the kernels", error))
      return false;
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
