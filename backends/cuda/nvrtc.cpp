#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <vector>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::cuda {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> folders() {
  std::error_code ignored;
  const fs::path above = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  std::vector<fs::path> all = {
      above / "nvidia/lib",                // From build/bin.
      above.parent_path() / "nvidia/lib",  // From build/test/bin.
      // From site-packages/kiln/bin. Where both are installed, the modules of 12 run on more drivers.
      above.parent_path() / "nvidia/cuda_nvrtc/lib",
      above.parent_path() / "nvidia/cu13/lib",
  };
  if (const char* toolkit = std::getenv("CUDA_HOME")) all.push_back(fs::path(toolkit) / "lib64");
  all.insert(all.end(), {"/usr/local/cuda/lib64", ""});
  return all;
}

std::vector<fs::path> candidates() {
  const char* variable = std::getenv("KILN_NVRTC");
  const fs::path chosen = variable != nullptr ? variable : "";
  std::error_code ignored;
  if (!chosen.empty() && !fs::is_directory(chosen, ignored)) return {chosen};
  std::vector<fs::path> paths;
  for (const fs::path& folder : chosen.empty() ? folders() : std::vector{chosen})
    paths.insert(paths.end(), {folder / "libnvrtc.so.13", folder / "libnvrtc.so.12"});
  return paths;
}

// NVRTC opens its builtins by name alone, which finds them only if they are already loaded or on the path.
void preloadBuiltins(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with("libnvrtc-builtins.so."))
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
      "--target cuda needs NVRTC 12 or 13 ({}); install the CUDA Toolkit or the wheel's `cuda` or `cuda12` "
      "extra, or set "
      "KILN_NVRTC to the library",
      dlerror());
}

struct Nvrtc {
  using Program = void*;

  template <typename... Parameters>
  int call(const std::string& name, Parameters... arguments) const {
    auto* function = reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name.c_str()));
    if (function == nullptr) fail("the NVRTC library lacks {}; set KILN_NVRTC to NVRTC 12 or 13", name);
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

  int version() const {
    int major = 0, minor = 0;
    KILN_CHECK(call("nvrtcVersion", &major, &minor) == 0);
    return major * 1000 + minor * 10;
  }

  std::vector<int> architectures() const {
    int count = 0;
    KILN_CHECK(call("nvrtcGetNumSupportedArchs", &count) == 0);
    std::vector<int> all(count);
    KILN_CHECK(call("nvrtcGetSupportedArchs", all.data()) == 0);
    return all;
  }

  /// Its version has no patch level, so the library's size stands in for one.
  std::string identity() const {
    Dl_info file{};
    KILN_CHECK(dladdr(dlsym(library, "nvrtcVersion"), &file) != 0);
    std::error_code ignored;
    return fmt::format("NVRTC {} of {} bytes", version(), fs::file_size(file.dli_fname, ignored));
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

const Nvrtc& loadedNvrtc() {
  static const Nvrtc nvrtc;
  return nvrtc;
}

}  // namespace

int nvrtcVersion() { return loadedNvrtc().version(); }

bool canCompileFor(int architecture) {
  return std::ranges::count(loadedNvrtc().architectures(), architecture) > 0;
}

Compiled compile(const std::string& source, int architecture, Registers registers, const KernelCache& cache) {
  const Nvrtc& nvrtc = loadedNvrtc();
  const std::string architectureFlag = fmt::format("--gpu-architecture=sm_{}", architecture);
  std::vector<const char*> options = {
      architectureFlag.c_str(),
      "--fmad=false",  // Only the IR's own Fma fuses, so a value that is computed twice comes out the same.
      "--ptxas-options=--verbose",
      "--disable-warnings",
  };
  if (registers == Registers::Frugal) options.push_back("--ptxas-options=--register-usage-level=3");
  // Leaves out textures and the device runtime, and starts sooner.
  if (nvrtc.version() >= 12040) options.push_back("--minimal");
  // NVRTC would otherwise start the driver to look for its cache.
  if (nvrtc.version() >= 12090) options.push_back("--no-cache");
  KernelCache::Parts parts = cache.remember({nvrtc.identity(), join(options, " "), source},
                                            [&] { return nvrtc.compile(source, options); });
  return {std::move(parts.at(0)), std::move(parts.at(1)), std::move(parts.at(2))};
}

}  // namespace kiln::cuda
