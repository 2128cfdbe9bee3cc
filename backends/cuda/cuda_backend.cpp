#include "backends/cuda/cuda_backend.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/prelude.h"
#include "backends/gpu/codegen/source_writer.h"
#include "backends/gpu/gpu_backend.h"
#include "lib/support/error.h"
#include "lib/support/parallel.h"

namespace kiln {
namespace {

using Format = DeviceImage::Format;

struct Source {
  std::vector<int> kernels;
  std::string text = fmt::format("{}{}", cuda::kPrelude, gpu::kCommonPrelude);
};

/// Sources big enough to repay NVRTC's start, and many enough to keep all cores busy.
std::vector<Source> writeSources(const std::vector<Function>& kernels) {
  constexpr size_t kBytesPerSource = 120'000;
  std::vector<Source> sources;
  for (int i = 0; i < std::ssize(kernels); ++i) {
    if (sources.empty() || sources.back().text.size() > kBytesPerSource) sources.emplace_back();
    sources.back().kernels.push_back(i);
    sources.back().text += "\n" + gpu::writeKernel(kernels[i], Device::Cuda);
  }
  return sources;
}

/// From the log of ptxas, which says "... 8 bytes spill stores ... Used 40 registers ...".
DeviceImage::Resources resourcesOf(const std::string& log, const Function& kernel) {
  const size_t start = log.find("Function properties for " + kernel.name + "\n");
  const auto numberBefore = [&](const char* words) {
    const size_t end = log.find(words, start);
    if (end == std::string::npos) bug("the log of NVRTC lacks the{} of {}", words, kernel.name);
    return std::stoi(log.substr(log.rfind(' ', end - 1), 16));
  };
  return {numberBefore(" registers"), numberBefore(" bytes spill stores")};
}

// ptxas may spill a few registers to fit in one more block. Such a kernel is compiled again without that aim.
cuda::Compiled compileWithoutSpills(const Source& source, const std::vector<Function>& kernels,
                                    int architecture, const KernelCache& cache) {
  cuda::Compiled compiled = cuda::compile(source.text, architecture, cache);
  std::string text = source.text;
  for (const int index : source.kernels) {
    const Function& kernel = kernels[index];
    if (resourcesOf(compiled.log, kernel).spilledBytes > 0)
      text.insert(text.find(fmt::format("KERNEL({}) {}(", kernel.threadsPerBlock, kernel.name)), "ROOMY_");
  }
  return text == source.text ? compiled : cuda::compile(text, architecture, cache);
}

/// The default leaves out a GPU that is newer than NVRTC. Its driver is newer too, and so takes the PTX.
std::vector<int> compilableArchitectures(const GpuSpec& gpu) {
  std::vector<int> architectures;
  for (const int architecture : gpu.architectures) {
    if (cuda::canCompileFor(architecture)) {
      architectures.push_back(architecture);
    } else if (gpu.areArchitecturesNamed) {
      fail("NVRTC {}.{} cannot compile for {}; set KILN_NVRTC to a later one, or give an earlier --arch",
           cuda::nvrtcVersion() / 1000, cuda::nvrtcVersion() % 1000 / 10, smName(architecture));
    }
  }
  return architectures;
}

class CudaBackend : public gpu::GpuBackend {
 public:
  CudaBackend(Target target, KernelCache cache) : GpuBackend(std::move(target)), cache_(std::move(cache)) {}

  DeviceCode compile(const std::vector<Function>& kernels, const DumpFile& dump) const override {
    const std::vector<Source> sources = writeSources(kernels);
    const size_t count = sources.size();
    for (size_t i = 0; dump && i < count; ++i) dump(fmt::format("kernels{}.cu", i), sources[i].text);

    const std::vector<int> architectures = compilableArchitectures(target.gpu);
    std::vector<cuda::Compiled> results(count * architectures.size());
    parallelFor(std::ssize(results), [&](int64_t i) {
      results[i] = compileWithoutSpills(sources[i % count], kernels, architectures[i / count], cache_);
    });

    // A driver loads any cubin of its major version, but no PTX that is newer than itself.
    const int version = cuda::nvrtcVersion(), firstOfMajor = version / 1000 * 1000;
    DeviceCode code;
    for (size_t i = 0; i < results.size(); ++i) {
      const int architecture = architectures[i / count];
      const std::vector<int>& held = sources[i % count].kernels;
      auto& [cubin, ptx, log] = results[i];
      if (dump) {
        dump(fmt::format("kernels{}.sm_{}.ptx", i % count, architecture), ptx);
        dump(fmt::format("kernels{}.sm_{}.log", i % count, architecture), log);
      }
      code.push_back({.format = Format::Cubin,
                      .architecture = architecture,
                      .kernels = held,
                      .bytes = std::move(cubin),
                      .oldestDriver = firstOfMajor});
      for (const int index : held) code.back().resources.push_back(resourcesOf(log, kernels[index]));
      code.push_back({.format = Format::Ptx,
                      .architecture = architecture,
                      .kernels = held,
                      .bytes = std::move(ptx),
                      .oldestDriver = version});
    }
    return code;
  }

 private:
  KernelCache cache_;
};

}  // namespace

std::unique_ptr<Backend> makeCudaBackend(Target target, KernelCache cache) {
  return std::make_unique<CudaBackend>(std::move(target), std::move(cache));
}

}  // namespace kiln
