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

// ptxas spills registers to fit in the blocks that a kernel asks for, or that it aims at itself, or to start
// loads early. So it is asked to be frugal, and then for fewer and fewer blocks.
cuda::Compiled compileWithoutSpills(std::string text, const Function& kernel, int architecture,
                                    const KernelCache& cache) {
  for (int resident = std::max(kernel.residentBlocks, 1);; --resident) {
    text.replace(0, text.find(')'), fmt::format("KERNEL({}, {}", kernel.threadsPerBlock, resident));
    cuda::Compiled compiled =
        cuda::compile(Source{{}, {text}}.text(), architecture, cuda::Registers::Frugal, cache);
    if (resident == 1 || resourcesOf(compiled.log, kernel).spilledBytes == 0) return compiled;
  }
}

struct Piece {
  std::vector<int> kernels;
  cuda::Compiled compiled;
};

/// The source's kernels together, and then each that spilled there on its own.
std::vector<Piece> compileSource(const Source& source, const std::vector<Function>& kernels, int architecture,
                                 const KernelCache& cache) {
  std::vector<Piece> pieces = {
      {{}, cuda::compile(source.text(), architecture, cuda::Registers::Eager, cache)}};
  for (size_t i = 0; i < source.kernels.size(); ++i) {
    const int index = source.kernels[i];
    if (resourcesOf(pieces[0].compiled.log, kernels[index]).spilledBytes == 0) {
      pieces[0].kernels.push_back(index);
    } else {
      pieces.push_back({{index}, compileWithoutSpills(source.texts[i], kernels[index], architecture, cache)});
    }
  }
  std::erase_if(pieces, [](const Piece& piece) { return piece.kernels.empty(); });
  return pieces;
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

// Arguments may have 4,096 bytes, of which a tensor takes 8. The rest is left for outputs, workspaces and
// sizes.
constexpr DeviceTraits kTraits{.mostKernelInputs = 448,
                               .hasCostlyLaunches = true,
                               .hasSlowGathers = true,
                               .takesStridedEndpoints = true,
                               .storesHalves = true};

class CudaBackend : public gpu::GpuBackend {
 public:
  CudaBackend(Target target, KernelCache cache)
      : GpuBackend(std::move(target), kTraits), cache_(std::move(cache)) {}

  DeviceCode compile(const Plan& plan, const std::string&, const DumpFile& dump) const override {
    const std::vector<Function>& kernels = plan.functions;
    const std::vector<Source> sources = writeSources(kernels);
    const size_t count = sources.size();
    for (size_t i = 0; dump && i < count; ++i) dump(fmt::format("kernels{}.cu", i), sources[i].text());

    const std::vector<int> architectures = compilableArchitectures(target.gpu);
    std::vector<std::vector<Piece>> results(count * architectures.size());
    parallelFor(std::ssize(results), [&](int64_t i) {
      results[i] = compileSource(sources[i % count], kernels, architectures[i / count], cache_);
    });

    // A driver loads any cubin of its major version, but no PTX that is newer than itself.
    const int version = cuda::nvrtcVersion(), firstOfMajor = version / 1000 * 1000;
    DeviceCode code;
    for (size_t i = 0; i < results.size(); ++i) {
      const int architecture = architectures[i / count];
      for (Piece& piece : results[i]) {
        auto& [cubin, ptx, log] = piece.compiled;
        if (dump) {
          const std::string which = &piece == results[i].data() ? "" : "." + kernels[piece.kernels[0]].name;
          dump(fmt::format("kernels{}{}.sm_{}.ptx", i % count, which, architecture), ptx);
          dump(fmt::format("kernels{}{}.sm_{}.log", i % count, which, architecture), log);
        }
        code.push_back({.format = Format::Cubin,
                        .architecture = architecture,
                        .kernels = piece.kernels,
                        .bytes = std::move(cubin),
                        .oldestDriver = firstOfMajor});
        for (const int index : piece.kernels)
          code.back().resources.push_back(resourcesOf(log, kernels[index]));
        code.push_back({.format = Format::Ptx,
                        .architecture = architecture,
                        .kernels = piece.kernels,
                        .bytes = std::move(ptx),
                        .oldestDriver = version});
      }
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
