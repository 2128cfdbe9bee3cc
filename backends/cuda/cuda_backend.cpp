#include "backends/cuda/cuda_backend.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/prelude.h"
#include "backends/gpu/gpu_backend.h"
#include "backends/gpu/codegen/source_writer.h"
#include "lib/support/parallel.h"

namespace kiln {
namespace {

using Format = DeviceImage::Format;

/// Sources big enough to repay NVRTC's start, and many enough to keep all cores busy.
DeviceCode writeSources(const std::vector<Function>& kernels) {
  constexpr size_t kBytesPerSource = 120'000;
  DeviceCode sources;
  for (int i = 0; i < std::ssize(kernels); ++i) {
    if (sources.empty() || sources.back().bytes.size() > kBytesPerSource) {
      sources.push_back(
          {.format = Format::CudaSource, .bytes = fmt::format("{}{}", cuda::kPrelude, gpu::kCommonPrelude)});
    }
    sources.back().kernels.push_back(i);
    sources.back().bytes += "\n" + gpu::writeKernel(kernels[i], Device::Cuda);
  }
  return sources;
}

bool spills(const std::string& log, const std::string& kernel) {
  const size_t properties = log.find("Function properties for " + kernel + "\n");
  return properties != std::string::npos &&
         log.find(" 0 bytes spill stores", properties) > log.find("bytes spill stores", properties);
}

// ptxas may spill a few registers to fit in one more block. Such a kernel is compiled again without that aim.
cuda::Compiled compileWithoutSpills(const DeviceImage& source, const std::vector<Function>& kernels,
                                    int architecture, const KernelCache& cache) {
  cuda::Compiled compiled = cuda::compile(source.bytes, architecture, cache);
  std::string text = source.bytes;
  for (const int index : source.kernels) {
    const Function& kernel = kernels[index];
    if (spills(compiled.log, kernel.name))
      text.insert(text.find(fmt::format("KERNEL({}) {}(", kernel.threadsPerBlock, kernel.name)), "ROOMY_");
  }
  return text == source.bytes ? compiled : cuda::compile(text, architecture, cache);
}

class CudaBackend : public gpu::GpuBackend {
 public:
  CudaBackend(Target target, KernelCache cache) : GpuBackend(std::move(target)), cache_(std::move(cache)) {}

  DeviceCode compile(const std::vector<Function>& kernels, const DumpFile& dump) const override {
    DeviceCode code = writeSources(kernels);
    const size_t sources = code.size();
    for (size_t i = 0; dump && i < sources; ++i) dump(fmt::format("kernels{}.cu", i), code[i].bytes);

    const std::vector<int>& architectures = target.gpu.architectures;
    std::vector<cuda::Compiled> results(sources * architectures.size());
    parallelFor(std::ssize(results), [&](int64_t i) {
      results[i] = compileWithoutSpills(code[i % sources], kernels, architectures[i / sources], cache_);
    });

    for (size_t i = 0; i < results.size(); ++i) {
      const int architecture = architectures[i / sources];
      if (dump) {
        dump(fmt::format("kernels{}.sm_{}.ptx", i % sources, architecture), results[i].ptx);
        dump(fmt::format("kernels{}.sm_{}.log", i % sources, architecture), results[i].log);
      }
      code.push_back({Format::Cubin, architecture, code[i % sources].kernels, std::move(results[i].cubin)});
      code.push_back({Format::Ptx, architecture, code[i % sources].kernels, std::move(results[i].ptx)});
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
