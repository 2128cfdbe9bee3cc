#include "lib/target/target.h"

#include <algorithm>
#include <array>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "lib/target/cpu_spec.h"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 4> kPrecisions = {"fp32", "tf32", "fp16", "bf16"};

constexpr std::array<std::string_view, 4> kSystems = {"none", "linux", "android", "windows"};

Precision parsePrecision(const std::string& name) {
  const auto* found = std::ranges::find(kPrecisions, name);
  if (found == kPrecisions.end())
    fail("unknown precision '{}'; use one of {}", name, join(kPrecisions, ", "));
  return static_cast<Precision>(found - kPrecisions.begin());
}

Os parseOs(const std::string& name) {
  const auto* found = std::find(kSystems.begin() + 1, kSystems.end(), name);
  if (found == kSystems.end()) fail("unknown system '{}'; use linux, android or windows", name);
  return static_cast<Os>(found - kSystems.begin());
}

/// `cpu` is what --target and --arch imply.
void requireSystemFits(Os os, const CpuSpec& cpu) {
  if (cpu.isBareMetal()) fail("firmware runs under no operating system; drop --os, and end its name in .a");
  if (cpu.os != Os::Linux && cpu.os != os)
    fail("--arch names {}, and the module is for {}", nameOf(cpu.os), nameOf(os));
  if (os == Os::Windows && !cpu.isX86())
    fail("Windows modules are for x86-64 only; give an --arch such as x86-64-v3");
  if (os == Os::Android && cpu.isX86()) fail("Android modules are for AArch64 only; give --arch aarch64");
}

}  // namespace

bool CpuSpec::has(std::string_view feature) const { return std::ranges::count(features, feature) > 0; }

std::string CpuSpec::triple() const {
  const std::string family = isX86() ? "x86_64" : "aarch64";
  switch (os) {
    case Os::None: return "thumbv7em-unknown-none-eabihf";
    case Os::Linux: return family + "-unknown-linux-gnu";
    case Os::Android: return family + "-unknown-linux-android";
    case Os::Windows: return family + "-pc-windows-msvc";
  }
  bug("{} has no triple", name);
}

std::string_view nameOf(Os os) { return kSystems[static_cast<size_t>(os)]; }
std::string_view nameOf(Precision precision) { return kPrecisions[static_cast<size_t>(precision)]; }

double errorBoundOf(Precision precision) {
  if (precision == Precision::Fp32) return 1e-4;
  return precision == Precision::Bf16 ? 5e-2 : 1e-2;
}

std::string Target::key() const {
  if (device == Device::Cpu && !cpu.isBareMetal()) return name + ":" + cpu.name;
  return device == Device::Cuda ? name + ":" + join(gpu.architectures, ",", smName) : name;
}

Target makeTarget(const std::string& name, const std::string& arch, const std::string& precision, int threads,
                  const std::string& os) {
  // The machine that compiles says nothing about one with another system.
  const char* const foreignCpu = os == "windows" ? "x86-64" : os == "android" ? "aarch64" : nullptr;
  const auto oldestCpu = [&] { return foreignCpu != nullptr ? namedCpu(foreignCpu) : baselineCpu(); };
  Target target{.name = name, .precision = parsePrecision(precision)};
  if (name == "cpu") {
    target.cpu = !arch.empty() ? namedCpu(arch) : foreignCpu != nullptr ? oldestCpu() : hostCpu(threads);
    if (threads > 0) target.cpu.threads = threads;
    // A module asks a processor for nothing that it cannot have used.
    std::erase_if(target.cpu.features, [&](const std::string& feature) {
      if (feature.starts_with("amx")) return !arch.ends_with(kWithAmx);
      return feature.ends_with("bf16") ? target.precision != Precision::Bf16
                                       : feature == "fp16fml" && target.precision == Precision::Fp32;
    });
  } else if (name == "cuda") {
    std::vector<std::string> names = split(arch, ',');
    std::erase(names, "");
    target.device = Device::Cuda;
    target.cpu = std::erase(names, "aarch64") > 0 ? namedCpu("aarch64") : oldestCpu();
    const bool needsAmpere = target.precision == Precision::Tf32 || target.precision == Precision::Bf16;
    target.gpu = cudaSpec(names, needsAmpere ? 80 : 75, !target.cpu.isX86());
  } else if (name == "opencl" || name == "adreno") {
    target.gpu = name == "adreno" ? adrenoSpec() : openClSpec();
    target.device = Device::OpenCl;
    target.cpu = arch.empty() ? oldestCpu() : namedCpu(arch);
  } else if (name == "cortex-m7") {
    if (!arch.empty()) fail("--target cortex-m7 takes no --arch");
    target.cpu = cortexM7();
  } else {
    const std::vector<std::string> known = {"cpu", "cuda", "opencl", "adreno", "cortex-m7"};
    fail("unknown target '{}' (the targets are {}){}", name, join(known, ", "), suggestion(name, known));
  }
  if (!os.empty()) {
    requireSystemFits(parseOs(os), target.cpu);
    target.cpu.os = parseOs(os);
  }
  return target;
}

}  // namespace kiln
