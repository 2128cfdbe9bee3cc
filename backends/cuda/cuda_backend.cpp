#include "backends/cuda/cuda_backend.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/prelude.h"
#include "backends/gpu/codegen/source_writer.h"
#include "backends/gpu/gpu_backend.h"
#include "lib/support/error.h"
#include "lib/support/parallel.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

using Format = DeviceImage::Format;

struct Source {
  std::vector<int> kernels;
  std::vector<std::string> texts;

  std::string text() const {
    return fmt::format("{}{}\n{}", cuda::kPrelude, gpu::kCommonPrelude, join(texts, "\n"));
  }
};

/// Sources big enough to repay NVRTC's start, and many enough to keep all cores busy.
std::vector<Source> writeSources(const std::vector<Function>& kernels) {
  constexpr size_t kBytesPerSource = 120'000;
  std::vector<Source> sources;
  size_t bytes = 0;
  for (int i = 0; i < std::ssize(kernels); ++i) {
    if (sources.empty() || bytes > kBytesPerSource) sources.emplace_back(), bytes = 0;
    sources.back().kernels.push_back(i);
    bytes += sources.back().texts.emplace_back(gpu::writeKernel(kernels[i], Device::Cuda)).size();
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

// ptxas spills registers to fit in the blocks that a kernel asks for, or that it aims at itself. Such a
// kernel is compiled again for one block fewer.
cuda::Compiled compileWithoutSpills(Source source, const std::vector<Function>& kernels, int architecture,
                                    const KernelCache& cache) {
  Ints resident;
  for (const int index : source.kernels) resident.push_back(kernels[index].residentBlocks);
  for (;;) {
    cuda::Compiled compiled = cuda::compile(source.text(), architecture, cache);
    bool isFinal = true;
    for (size_t i = 0; i < source.kernels.size(); ++i) {
      const Function& kernel = kernels[source.kernels[i]];
      if (resourcesOf(compiled.log, kernel).spilledBytes == 0 || resident[i] == 1) continue;
      resident[i] = std::max<int64_t>(resident[i] - 1, 1);
      std::string& text = source.texts[i];
      text.replace(0, text.find(')'), fmt::format("KERNEL({}, {}", kernel.threadsPerBlock, resident[i]));
      isFinal = false;
    }
    if (isFinal) return compiled;
  }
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
    for (size_t i = 0; dump && i < count; ++i) dump(fmt::format("kernels{}.cu", i), sources[i].text());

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
