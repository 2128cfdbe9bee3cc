#include "lib/target/cpu_spec.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/AArch64TargetParser.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/X86TargetParser.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

#include "lib/runtime/cores.h"
#include "lib/runtime/cpu_feature_list.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

#ifdef __x86_64__
constexpr bool kHostIsX86 = true;
#else
constexpr bool kHostIsX86 = false;
#endif

// Intel's have one multiplier of 512 bits where its servers have two, which comes to the same.
constexpr std::string_view kWithHalfWidthMultipliers[] = {"znver1",         "znver4",    "cannonlake",
                                                          "icelake-client", "tigerlake", "rocketlake"};

using HasFeature = std::function<bool(llvm::StringRef)>;

std::vector<std::string> featuresAmong(const auto& list, const HasFeature& has) {
  std::vector<std::string> names;
  for (const auto& feature : list) {
    if (has(feature.name)) names.emplace_back(feature.name);
  }
  return names;
}

CpuSpec x86Cpu(const std::string& name, const HasFeature& has) {
  CpuSpec spec{.isa = Isa::X86, .name = name, .features = featuresAmong(runtime::kX86Features, has)};
  if (spec.has("avx512bw")) {
    spec.vectorBytes = 64;
    spec.vectorRegisters = 32;
    spec.l2Bytes = 1 << 20;
    // Intel's servers reach their L3 over a mesh: 17 GB/s, measured on Skylake.
    spec.l3BytesPerCycle = 7;
  } else if (spec.has("avx")) {
    spec.vectorBytes = 32;
  }
  if (std::ranges::count(kWithHalfWidthMultipliers, name) > 0) spec.vectorPasses = 2;
  // Measured on Zen 4, as two cores stream weights.
  if (name.starts_with("znver"))
    std::tie(spec.l3BytesPerCycle, spec.coreMemoryBytesPerCycle) = std::pair(24, 5.5);
  return spec;
}

CpuSpec armCpu(const std::string& name, const HasFeature& has) {
  const auto hasOrIsBasic = [&](llvm::StringRef feature) { return feature == "neon" || has(feature); };
  return {.isa = Isa::Arm64,
          .name = name,
          .features = featuresAmong(runtime::kArmFeatures, hasOrIsBasic),
          .vectorRegisters = 32};
}

struct Processors {
  int threads, cores, allowedCores;
};

// Whatever the affinity mask, since a build system that pins its jobs must not change a module's bytes.
Processors machineProcessors() {
  const int threads = std::clamp<int>(sysconf(_SC_NPROCESSORS_ONLN), 1, 64 * runtime::kMaskWords);
  uint64_t mask[runtime::kMaskWords] = {};
  for (int i = 0; i < threads; ++i) mask[i / 64] |= uint64_t{1} << i % 64;
  const int cores = runtime::coresAmong(mask, runtime::kMaskWords, "");
  return {threads, cores, runtime::withinQuota(cores)};
}

}  // namespace

CpuSpec hostCpu(int threads) {
  const llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  const auto has = [&](llvm::StringRef feature) { return features.lookup(feature); };
  CpuSpec spec = (kHostIsX86 ? x86Cpu : armCpu)(llvm::sys::getHostCPUName().str(), has);
  if (const int64_t bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 0) spec.l1Bytes = bytes;
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) spec.l2Bytes = bytes;
  static const Processors processors = machineProcessors();
  spec.threads = threads > 0 ? threads : processors.allowedCores;
  // A virtual machine, or one die of many, reports the L3 of the whole socket. A Zen has 4 MB for each core.
  const int64_t mostL3 = std::max(spec.l3Bytes, int64_t{spec.threads} << 22);
  if (const int64_t bytes = sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0) spec.l3Bytes = std::min(bytes, mostL3);
  spec.threadsPerCore =
      (std::min(spec.threads, processors.threads) + processors.cores - 1) / processors.cores;
  return spec;
}

CpuSpec baselineCpu() { return namedCpu(kHostIsX86 ? "x86-64" : "aarch64"); }

// With the single-precision FPU, whose code runs on the double-precision one too.
CpuSpec cortexM7() {
  return {.isa = Isa::Thumb,
          .os = Os::None,
          .name = "cortex-m7",
          .features = {"dsp", "fp-armv8d16sp"},
          .vectorBytes = 4,
          .vectorRegisters = 32,
          .threads = 1};
}

CpuSpec namedCpu(const std::string& name) {
  if (name.ends_with(kWithAmx)) {
    CpuSpec spec = namedCpu(name.substr(0, name.size() - kWithAmx.size()));
    if (!spec.has("amx-bf16")) fail("--arch {}: that processor has no AMX; try sapphirerapids+amx", name);
    return spec;
  }
  if (constexpr std::string_view kAndroid = "-android"; name.ends_with(kAndroid)) {
    CpuSpec spec = namedCpu(name.substr(0, name.size() - kAndroid.size()));
    if (spec.isX86()) fail("--arch {}: Android modules are for AArch64 only; use aarch64-android", name);
    spec.os = Os::Android;
    return spec;
  }
  if (name == "aarch64") return armCpu("generic", [](llvm::StringRef) { return false; });
  if (llvm::X86::parseArchX86(name, /*Only64Bit=*/true) != llvm::X86::CK_None) {
    llvm::SmallVector<llvm::StringRef> features;
    llvm::X86::getFeaturesForCPU(name, features);
    // The list leaves out what its members imply, such as AVX beside AVX2.
    llvm::StringMap<bool> all;
    for (const llvm::StringRef feature : features) {
      all[feature] = true;
      llvm::X86::updateImpliedFeatures(feature, true, all);
    }
    return x86Cpu(name, [&](llvm::StringRef feature) { return all.lookup(feature); });
  }
  if (const auto arm = llvm::AArch64::parseCpu(name)) {
    return armCpu(name, [&](llvm::StringRef feature) {
      return arm->getImpliedExtensions().test(llvm::AArch64::parseArchExtension(feature)->ID);
    });
  }
  llvm::SmallVector<llvm::StringRef> known = {"aarch64", "aarch64-android"};
  llvm::X86::fillValidCPUArchList(known, /*Only64Bit=*/true);
  llvm::AArch64::fillValidCPUArchList(known);
  fail("unknown CPU '{}' (--arch takes an LLVM CPU name such as x86-64-v3, cascadelake or neoverse-n1){}",
       name, suggestion(name, {known.begin(), known.end()}));
}

}  // namespace kiln
