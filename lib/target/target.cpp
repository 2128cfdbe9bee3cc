#include "lib/target/target.h"

#include <algorithm>
#include <array>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "lib/target/cpu_spec.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 4> kPrecisions = {"fp32", "tf32", "fp16", "bf16"};

struct CudaArchitecture {
  int number;
  int multiprocessors;  // Of a common card of that architecture.
  int sharedKiB;
};

constexpr std::array<CudaArchitecture, 11> kCudaArchitectures = {{
    {75, 40, 64},
    {80, 108, 163},
    {86, 82, 99},
    {87, 16, 163},
    {89, 58, 99},
    {90, 132, 227},
    {100, 148, 227},
    {103, 148, 227},
    {110, 20, 227},
    {120, 84, 99},
    {121, 48, 99},
}};

std::string smName(int number) { return fmt::format("sm_{}", number); }

GpuSpec cudaSpec(std::vector<std::string> names, Precision precision) {
  // The PTX for sm_80 runs on every later architecture too. sm_75 lacks TF32 and BF16.
  if (names.empty()) {
    names = {"sm_80"};
    if (precision == Precision::Fp32 || precision == Precision::Fp16) names.emplace_back("sm_75");
  }
  GpuSpec spec{.multiprocessors = 0, .maxThreadsPerBlock = 1024, .sharedBytes = 1 << 30};
  for (const CudaArchitecture& known : kCudaArchitectures) {
    if (std::erase(names, smName(known.number)) == 0) continue;
    spec.architectures.push_back(known.number);
    spec.multiprocessors = std::max(spec.multiprocessors, known.multiprocessors);
    spec.sharedBytes = std::min<int64_t>(spec.sharedBytes, known.sharedKiB << 10);
  }
  if (!names.empty()) {
    fail("unknown CUDA architecture '{}'; --arch takes a list of {}", names[0],
         join(kCudaArchitectures, ", ", [](const auto& known) { return smName(known.number); }));
  }
  return spec;
}

Precision parsePrecision(const std::string& name) {
  const auto* found = std::ranges::find(kPrecisions, name);
  if (found == kPrecisions.end())
    fail("unknown precision '{}'; use one of {}", name, join(kPrecisions, ", "));
  return static_cast<Precision>(found - kPrecisions.begin());
}

}  // namespace

bool CpuSpec::has(std::string_view feature) const { return std::ranges::count(features, feature) > 0; }

std::string_view nameOf(Precision precision) { return kPrecisions[static_cast<size_t>(precision)]; }

double errorBoundOf(Precision precision) {
  if (precision == Precision::Fp32) return 1e-4;
  return precision == Precision::Bf16 ? 5e-2 : 1e-2;
}

std::string Target::key() const {
  if (device == Device::Cpu && !cpu.isBareMetal()) return name + ":" + cpu.name;
  return device == Device::Cuda ? name + ":" + join(gpu.architectures, ",", smName) : name;
}

Target makeTarget(const std::string& name, const std::string& arch, const std::string& precision) {
  Target target{.name = name, .precision = parsePrecision(precision)};
  if (name == "cpu") {
    target.cpu = arch.empty() ? hostCpu() : namedCpu(arch);
  } else if (name == "cuda") {
    std::vector<std::string> names = split(arch, ',');
    std::erase(names, "");
    target.device = Device::Cuda;
    target.cpu = std::erase(names, "aarch64") > 0 ? namedCpu("aarch64") : baselineCpu();
    target.gpu = cudaSpec(names, target.precision);
  } else if (name == "opencl" || name == "adreno") {
    constexpr int64_t kImageSideOfEveryDevice = 8192;
    if (name == "adreno") target.gpu = {.multiprocessors = 4, .longestImageSide = kImageSideOfEveryDevice};
    target.device = Device::OpenCl;
    target.cpu = arch.empty() ? baselineCpu() : namedCpu(arch);
  } else if (name == "cortex-m7") {
    if (!arch.empty()) fail("--target cortex-m7 takes no --arch");
    target.cpu = cortexM7();
  } else {
    const std::vector<std::string> known = {"cpu", "cuda", "opencl", "adreno", "cortex-m7"};
    fail("unknown target '{}' (the targets are {}){}", name, join(known, ", "), suggestion(name, known));
  }
  return target;
}

}  // namespace kiln
