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

struct Code {
  const format::Header* plan = nullptr;
  const Image* image = nullptr;
  int fitness = 0;
};

/// The first of the images that suit a GPU best, among those whose fitness is below `limit`.
Code fittestBelow(int limit, int architecture) {
  Code best;
  forEachVariant([&](const format::Header& plan) {
    for (const Image& image : view(plan.images)) {
      const int own = fitness(image, architecture);
      if (own < limit && own > best.fitness) best = {&plan, &image, own};
    }
  });
  return best;
}

/// Packs the plan's weights, which other plans' lie among. Returns their size.
int64_t placeWeights(const format::Header& plan, Array<int64_t>& offsets) {
  const Span<const format::Storage> storages = view(plan.storages);
  int64_t end = 0;
  for (int64_t i = 0; i < storages.count; ++i) {
    if (storages[i].place != format::Place::Weights) continue;
    int64_t twin = 0;
    while (memcmp(&storages[twin], &storages[i], sizeof(format::Storage)) != 0) ++twin;
    offsets[i] = twin < i ? offsets[twin] : end;
    if (twin == i) end += roundUp(storages[i].bytes, format::kAlignment);
  }
  return end;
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
  if (isReady) __atomic_store_n(&chosenVariant, plan_, __ATOMIC_RELAXED);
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
  const DriverLibrary library = openCudaDriver();
  if (library.problem != nullptr) return error.fail(KILN_UNAVAILABLE, library.problem);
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
  plan_ = &payload();
  if (plan_->kernels.count == 0) return true;
  const int architecture = attribute(kComputeCapabilityMajor) * 10 + attribute(kComputeCapabilityMinor);
  const int sharedBytes = attribute(kMostSharedBytesOptIn);
  int64_t neededBytes = 0;
  for (Code code = fittestBelow(INT32_MAX, architecture); code.image != nullptr;
       code = fittestBelow(code.fitness, architecture)) {
    if (code.plan->mostSharedBytes > sharedBytes) {
      neededBytes = code.plan->mostSharedBytes;
      continue;
    }
    if (version_ < code.image->oldestDriver) {
      refuseDriver(version_, code.image->oldestDriver, error);
      error.message.format(
          " for its PTX, since it has no cubin for this GPU; update the driver, or compile with --arch sm_{}",
          architecture);
      return false;
    }
    Handle module = nullptr;
    const int result = cuModuleLoadData(&module, textOf(code.image->bytes));
    if (result == kErrorNoBinaryForGpu) continue;
    plan_ = code.plan;
    return check(result, "load the kernels", error) && loadImagesLike(*code.image, module, error);
  }
  if (neededBytes > 0) {
    error.fail(KILN_UNAVAILABLE, "this GPU gives a block {} bytes of shared memory, and the module needs {}",
               sharedBytes, neededBytes);
  } else {
    error.fail(KILN_UNAVAILABLE, "this GPU is sm_{}, and the module needs a later one", architecture);
  }
  error.message.format("; compile it with --arch sm_{}", architecture);
  return false;
}

bool Gpu::loadImagesLike(const Image& first, Handle loaded, Error& error) {
  const Span<const Image> images = view(plan_->images);
  if (!modules_.allocate(images.count) || !kernels_.allocate(plan_->kernels.count)) {
    cuModuleUnload(loaded);
    return error.outOfMemory();
  }
  modules_[&first - images.items] = loaded;
  for (int64_t i = 0; i < images.count; ++i) {
    if (images[i].format != first.format || images[i].architecture != first.architecture) continue;
    if (&images[i] != &first &&
        !check(cuModuleLoadData(&modules_[i], textOf(images[i].bytes)), "load the kernels", error))
      return false;
    for (const int32_t index : view(images[i].kernels)) {
      const char* name = textOf(view(plan_->kernels)[index].name);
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
  const Span<const format::Storage> storages = view(plan_->storages);
  if (!weightOffsets_.allocate(storages.count)) return error.outOfMemory();
  const int64_t bytes = placeWeights(*plan_, weightOffsets_);
  if (bytes == 0) return true;
  Handle stream = nullptr;
  if (!check(cuMemAlloc(&weights_, bytes), "allocate GPU memory for the weights", error) ||
      !check(cuStreamCreate(&stream, kStreamNonBlocking), "create a stream", error)) {
    return false;
  }
  int result = 0;
  for (int64_t i = 0; result == 0 && i < storages.count; ++i) {
    if (storages[i].place == format::Place::Weights && storages[i].bytes > 0)
      result =
          cuMemcpyHtoDAsync(weights(i), hostWeights().items + storages[i].where, storages[i].bytes, stream);
  }
  const int waited = cuStreamSynchronize(stream);
  const bool isUploaded = check(result != 0 ? result : waited, "upload the weights", error);
  cuStreamDestroy(stream);
  return isUploaded;
}

}  // namespace kiln::runtime::cuda
