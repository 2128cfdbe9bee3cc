#include "lib/runtime/opencl_gpu.h"

#include "lib/runtime/payload.h"
#include "lib/runtime/weights.h"

namespace kiln::runtime::opencl {
namespace {

/// FNV-1a.
uint64_t hashOf(Span<const char> bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

/// Comes before the binary in a cache entry. Drivers may crash on a damaged binary.
struct CacheHeader {
  uint32_t bytes, hash;
};

uint64_t flagsFor(const void* contents) {
  return contents != nullptr ? kReadOnly | kCopyFromHost : kReadWrite;
}

}  // namespace

bool loadDriver(Driver& driver, Error& error) {
  const DriverLibrary library = openOpenClDriver();
  if (library.problem != nullptr) return error.fail(KILN_UNAVAILABLE, library.problem);
  bool isComplete = true;
#define KILN_LOAD(Result, name, ...) isComplete &= findFunction(library, #name, driver.name);
  KILN_OPENCL_FUNCTIONS(KILN_LOAD)
#undef KILN_LOAD
  return isComplete ||
         error.fail(KILN_UNAVAILABLE, "the OpenCL library is older than version 1.2; update it");
}

bool check(int result, const char* action, Error& error) {
  if (result == 0) return true;
  if (result == kAllocationFailure || result == kOutOfHostMemory) {
    return error.fail(KILN_OUT_OF_MEMORY, "cannot {}: out of memory", action);
  }
  return error.fail(KILN_DEVICE_ERROR, "cannot {} (OpenCL error {})", action, result);
}

Gpu::~Gpu() {
  if (weights_ != nullptr) clReleaseMemObject(weights_);
  for (const Handle texture : textures_) {
    if (texture != nullptr) clReleaseMemObject(texture);
  }
  for (const Handle program : programs_) {
    if (program != nullptr) clReleaseProgram(program);
  }
  if (context_ != nullptr) clReleaseContext(context_);
}

bool Gpu::open(Key key, Error& error, const Driver* driver, const char* cacheFolder) {
  static_cast<Driver&>(*this) = *driver;
  device_ = key.device;
  if (payload().textures.count > 0 && property(kHasImages) == 0) {
    return error.fail(KILN_UNAVAILABLE, "this OpenCL device has no images; compile for --target opencl");
  }
  int result = key.context != nullptr ? clRetainContext(key.context) : 0;
  context_ =
      key.context != nullptr ? key.context : clCreateContext(nullptr, 1, &device_, nullptr, nullptr, &result);
  if (!check(result, "create an OpenCL context", error)) return false;
  if (!programs_.allocate(payload().images.count)) return error.outOfMemory();
  for (int64_t i = 0; i < programs_.count; ++i) {
    const Span<const char> source = view(view(payload().images)[i].bytes);
    Message path;
    if (cacheFolder != nullptr) {
      nameCacheEntry(cacheFolder, source, path);
      if ((programs_[i] = loadCached(path.text())) != nullptr) continue;
    }
    if (!buildSource(source, programs_[i], error)) return false;
    if (cacheFolder != nullptr) saveCached(path.text(), programs_[i]);
  }
  return uploadWeights(error);
}

bool Gpu::uploadWeights(Error& error) {
  if (!textures_.allocate(payload().textures.count)) return error.outOfMemory();
  for (int64_t i = 0; i < textures_.count; ++i) {
    const format::Texture& texture = view(payload().textures)[i];
    if (texture.contents >= 0 && (textures_[i] = createImage(texture, error)) == nullptr) return false;
  }
  int64_t bytes = 0;
  for (const format::Storage& storage : view(payload().storages)) {
    if (storage.place == format::Place::Weights) bytes = max(bytes, storage.where + storage.bytes);
  }
  return bytes == 0 || (weights_ = createBuffer(bytes, hostWeights().items, error)) != nullptr;
}

int64_t Gpu::property(unsigned which) const {
  int64_t value = 0;
  clGetDeviceInfo(device_, which, sizeof(value), &value, nullptr);
  return value;
}

Handle Gpu::createBuffer(int64_t bytes, const void* contents, Error& error) const {
  if (const int64_t most = property(kLargestBuffer); bytes > most) {
    error.fail(KILN_OUT_OF_MEMORY, "cannot allocate {} bytes; the OpenCL device allows {} in one buffer",
               bytes, most);
    return nullptr;
  }
  int result = 0;
  const Handle buffer =
      clCreateBuffer(context_, flagsFor(contents), bytes, const_cast<void*>(contents), &result);
  return check(result, "allocate a buffer", error) ? buffer : nullptr;
}

Handle Gpu::createImage(const format::Texture& texture, Error& error) const {
  if (texture.width > property(kImageWidth) || texture.height > property(kImageHeight)) {
    error.fail(KILN_UNAVAILABLE,
               "an image needs {}x{} texels, and this device allows {}x{}; compile for --target opencl",
               texture.width, texture.height, property(kImageWidth), property(kImageHeight));
    return nullptr;
  }
  const ImageFormat texel{kRgba, static_cast<unsigned>(texture.bytesPerChannel == 2 ? kHalf : kFloat)};
  const ImageDescription size{kImage2d, static_cast<size_t>(texture.width),
                              static_cast<size_t>(texture.height)};
  const char* contents = texture.contents >= 0 ? hostWeights().items + texture.contents : nullptr;
  int result = 0;
  const Handle image =
      clCreateImage(context_, flagsFor(contents), &texel, &size, const_cast<char*>(contents), &result);
  return check(result, "create an image", error) ? image : nullptr;
}

int Gpu::build(Handle program) const {
  // By default, OpenCL may get a quotient wrong by 2.5 units in the last place.
  const bool canDivideExactly = (property(kSingleConfig) & kExactDivision) != 0;
  const char* options =
      canDivideExactly ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt" : "-cl-std=CL1.2 -w";
  return clBuildProgram(program, 1, &device_, options, nullptr, nullptr);
}

bool Gpu::buildSource(Span<const char> source, Handle& program, Error& error) const {
  int result = 0;
  program = clCreateProgramWithSource(context_, 1, &source.items, nullptr, &result);
  if (!check(result, "create a program", error)) return false;
  if (check(build(program), "build the kernels", error)) return true;
  size_t size = 0;
  Array<char> log;
  if (clGetProgramBuildInfo(program, device_, kBuildLog, 0, nullptr, &size) == 0 && log.allocate(size) &&
      clGetProgramBuildInfo(program, device_, kBuildLog, size, log.items, nullptr) == 0) {
    error.message.format(":\n{}", log.items);
  }
  return false;
}

void Gpu::nameCacheEntry(const char* folder, Span<const char> source, Message& path) const {
  char identity[2][256] = {};
  clGetDeviceInfo(device_, kDeviceName, sizeof(identity[0]), identity[0], nullptr);
  clGetDeviceInfo(device_, kDriverVersion, sizeof(identity[1]), identity[1], nullptr);
  const uint64_t hash = hashOf(source, hashOf({reinterpret_cast<char*>(identity), sizeof(identity)}));
  path.format("{}/kiln-{}.bin", folder, static_cast<int64_t>(hash >> 1));
}

Handle Gpu::loadCached(const char* path) const {
  CacheHeader header{};
  Array<char> entry;
  if (readFile(path, &header, sizeof(header)) != sizeof(header) ||
      !entry.allocate(sizeof(header) + header.bytes) ||
      readFile(path, entry.items, entry.count) != entry.count) {
    return nullptr;
  }
  const char* binary = entry.items + sizeof(header);
  const size_t size = header.bytes;
  if (static_cast<uint32_t>(hashOf({binary, header.bytes})) != header.hash) return nullptr;
  const Handle program = clCreateProgramWithBinary(context_, 1, &device_, &size, &binary, nullptr, nullptr);
  if (program == nullptr || build(program) == 0) return program;
  clReleaseProgram(program);
  return nullptr;
}

// A cache that cannot be written costs only time, so no failure here is an error.
void Gpu::saveCached(const char* path, Handle program) const {
  size_t size = 0;
  Array<char> entry;
  if (clGetProgramInfo(program, kBinarySizes, sizeof(size), &size, nullptr) != 0 || size == 0 ||
      !entry.allocate(sizeof(CacheHeader) + size)) {
    return;
  }
  char* binary = entry.items + sizeof(CacheHeader);
  if (clGetProgramInfo(program, kBinaries, sizeof(binary), &binary, nullptr) != 0) return;
  const CacheHeader header{static_cast<uint32_t>(size),
                           static_cast<uint32_t>(hashOf({binary, static_cast<int64_t>(size)}))};
  memcpy(entry.items, &header, sizeof(header));
  writeFile(path, entry.items, entry.count);
}

}  // namespace kiln::runtime::opencl
