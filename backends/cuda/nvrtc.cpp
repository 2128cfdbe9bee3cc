#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <vector>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::cuda {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLibraryName = "libnvrtc.so.13";

std::vector<fs::path> candidates() {
  std::error_code ignored;
  if (const char* chosen = std::getenv("KILN_NVRTC"); chosen != nullptr && *chosen != '\0') {
    return {fs::is_directory(chosen, ignored) ? fs::path(chosen) / kLibraryName : chosen};
  }
  const fs::path above = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  std::vector<fs::path> paths = {
      above / "nvidia/lib",                     // From build/bin.
      above.parent_path() / "nvidia/lib",       // From build/test/bin.
      above.parent_path() / "nvidia/cu13/lib",  // From site-packages/kiln/bin.
  };
  if (const char* toolkit = std::getenv("CUDA_HOME")) paths.push_back(fs::path(toolkit) / "lib64");
  paths.insert(paths.end(), {"/usr/local/cuda/lib64", ""});
  for (fs::path& path : paths) path /= kLibraryName;
  return paths;
}

// NVRTC opens its builtins by name alone, which finds them only if they are already loaded or on the path.
void preloadBuiltins(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with("libnvrtc-builtins.so.13"))
      dlopen(entry.path().c_str(), RTLD_LAZY);
  }
}

void* openLibrary() {
  for (const fs::path& path : candidates()) {
    void* library = dlopen(path.c_str(), RTLD_LAZY);
    if (library == nullptr) continue;
    preloadBuiltins(path.parent_path());
    return library;
  }
  fail(
      "--target cuda needs NVRTC 13 ({}); install the CUDA Toolkit or the wheel's `cuda` extra, or set "
      "KILN_NVRTC to the library",
      dlerror());
}

struct Nvrtc {
  using Program = void*;

  template <typename... Parameters>
  int call(const std::string& name, Parameters... arguments) const {
    auto* function = reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name.c_str()));
    if (function == nullptr) fail("the NVRTC library lacks {}; set KILN_NVRTC to {}", name, kLibraryName);
    return function(arguments...);
  }

  /// `what` is "CUBIN", "PTX" or "ProgramLog".
  std::string get(Program program, const std::string& what) const {
    size_t size = 0;
    KILN_CHECK(call("nvrtcGet" + what + "Size", program, &size) == 0);
    std::string bytes(size, '\0');
    KILN_CHECK(call("nvrtcGet" + what, program, bytes.data()) == 0);
    return bytes;
  }
  std::string getText(Program program, const std::string& what) const {
    const std::string text = get(program, what);
    return text.substr(0, text.find('\0'));
  }

  /// Its version has no patch level, so the library's size stands in for one.
  std::string identity() const {
    int major = 0, minor = 0;
    KILN_CHECK(call("nvrtcVersion", &major, &minor) == 0);
    Dl_info file{};
    KILN_CHECK(dladdr(dlsym(library, "nvrtcVersion"), &file) != 0);
    std::error_code ignored;
    return fmt::format("NVRTC {}.{} of {} bytes", major, minor, fs::file_size(file.dli_fname, ignored));
  }

  /// The cubin, the PTX and the log.
  KernelCache::Parts compile(const std::string& source, const std::vector<const char*>& options) const {
    Program program = nullptr;
    KILN_CHECK(call("nvrtcCreateProgram", &program, source.c_str(), "kernels.cu", 0, nullptr, nullptr) == 0);
    const auto destroy = [this](Program* owned) { call("nvrtcDestroyProgram", owned); };
    const std::unique_ptr<Program, decltype(destroy)> owner(&program, destroy);
    const int result = call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
    std::string log = getText(program, "ProgramLog");
    if (result != 0) bug("NVRTC failed with error {}: {}", result, log);
    return {get(program, "CUBIN"), getText(program, "PTX"), std::move(log)};
  }

  void* library = openLibrary();
};

}  // namespace

Compiled compile(const std::string& source, int architecture, const KernelCache& cache) {
  static const Nvrtc nvrtc;
  const std::string architectureFlag = fmt::format("--gpu-architecture=sm_{}", architecture);
  const std::vector<const char*> options = {
      architectureFlag.c_str(),
      "--fmad=false",  // Only the IR's own Fma fuses, so a value that is computed twice comes out the same.
      "--ptxas-options=--verbose",
      "--disable-warnings",
      "--minimal",   // Leaves out textures and the device runtime, and starts sooner.
      "--no-cache",  // NVRTC would otherwise start the driver to look for its cache.
  };
  KernelCache::Parts parts = cache.remember({nvrtc.identity(), join(options, " "), source},
                                            [&] { return nvrtc.compile(source, options); });
  return {std::move(parts.at(0)), std::move(parts.at(1)), std::move(parts.at(2))};
}

}  // namespace kiln::cuda
