// One OpenCL device in one OpenCL context, as all of a module's contexts see it: programs and weights.
#pragma once

#include "lib/runtime/error.h"
#include "lib/runtime/format.h"
#include "lib/runtime/opencl_driver.h"

namespace kiln::runtime::opencl {

bool loadDriver(Driver& driver, Error& error);
/// Records a failed call, as "cannot <action> (OpenCL error <result>)".
bool check(int result, const char* action, Error& error);

class Gpu : public Driver {
 public:
  struct Key {
    Handle device;
    Handle context;  ///< The caller's, or null for one of the module's own.
    bool operator==(const Key&) const = default;
  };

  Gpu() : Driver{} {}
  ~Gpu();
  bool open(Key key, Error& error, const Driver* driver, const char* cacheFolder);

  Handle device() const { return device_; }
  Handle context() const { return context_; }
  Handle program(int64_t image) const { return programs_[image]; }
  Handle weights() const { return weights_; }
  /// Null for a texture that holds no weights.
  Handle weightTexture(int64_t index) const { return textures_[index]; }
  /// A numeric property of the device.
  int64_t property(unsigned which) const;
  /// Null on failure.
  Handle createBuffer(int64_t bytes, const void* contents, Error& error) const;
  Handle createImage(const format::Texture& texture, Error& error) const;

 private:
  bool uploadWeights(Error& error);
  int build(Handle program) const;
  bool buildSource(Span<const char> source, Handle& program, Error& error) const;
  void nameCacheEntry(const char* folder, Span<const char> source, Message& path) const;
  Handle loadCached(const char* path) const;
  void saveCached(const char* path, Handle program) const;

  Handle device_ = nullptr, context_ = nullptr, weights_ = nullptr;
  Array<Handle> programs_, textures_;
};

}  // namespace kiln::runtime::opencl
