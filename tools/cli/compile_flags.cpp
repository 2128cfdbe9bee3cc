#include "tools/cli/compile_flags.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "lib/driver/backends.h"
#include "lib/module/installed_gpu.h"
#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "tools/cli/scan_file.h"
#include "tools/cli/tvm_spellings.h"

namespace kiln::cli {
namespace {

/// A flag's value of the form NAME=SIZES, where the name may hold anything.
struct NamedSizes {
  std::string name;
  Ints sizes;

  NamedSizes(const std::string& text, char separator, std::string_view flag, std::string_view example) {
    const size_t equals = text.rfind('=');
    bool valid = equals != std::string::npos;
    name = text.substr(0, equals);
    const std::string list = valid ? text.substr(equals + 1) : "";
    for (const std::string& part : list.empty() ? std::vector<std::string>{} : split(list, separator)) {
      const auto parsed = std::from_chars(part.data(), part.data() + part.size(), sizes.emplace_back());
      valid &= parsed.ec == std::errc() && parsed.ptr == part.data() + part.size() && sizes.back() >= 0;
    }
    if (!valid) fail("cannot read {} {}; write it like {}", flag, text, example);
  }
};

// In NAME=FILE either side may hold an '=', so the last one that a file follows ends the name.
size_t endOfName(const std::string& text) {
  for (size_t at = text.size(); at-- > 0;) {
    if (text[at] == '=' && access(text.c_str() + at + 1, F_OK) == 0) return at;
  }
  return text.rfind('=');
}

ImportOptions importOptions(const CompileFlags& flags) {
  ImportOptions options{.seedInput = flags.seedInput};
  for (const std::string& text : flags.inputShapes) {
    const NamedSizes shape(text, 'x', "--input-shape", "image=1x3x224x224");
    options.inputShapes[shape.name] = shape.sizes;
  }
  for (const std::string& text : flags.dims) {
    const auto [name, sizes] = NamedSizes(text, ':', "--dim", "batch=8 or batch=1:8:64");
    if ((sizes.size() != 1 && sizes.size() != 3) || !std::ranges::is_sorted(sizes)) {
      fail("--dim {} needs one size, or MIN:TYPICAL:MAX in rising order", text);
    }
    options.dims[name] = {sizes.front(), sizes[sizes.size() / 2], sizes.back()};
  }
  for (const auto& [input, file] : constantFiles(flags))
    options.constants[input] = readTensorFile(file, input);
  return options;
}

std::optional<WindowOptions> windowOptions(const WindowFlags& flags) {
  using enum WindowOptions::Package;
  using Blend = WindowOptions::Blend;
  using Padding = WindowOptions::Padding;
  if (flags.package.empty()) return std::nullopt;
  WindowOptions options{.package = flags.package == "nnunet" ? NnUnet : Monai,
                        .overlap = flags.overlap,
                        .mirroredAxes = flags.mirroredAxes,
                        .ensemble = flags.ensemble,
                        .argmax = flags.argmax,
                        .paddingValue = flags.paddingValue.value_or(0)};
  if (!flags.blend.empty()) options.blend = flags.blend == "gaussian" ? Blend::Gaussian : Blend::Constant;
  if (flags.padding == "reflect") options.padding = Padding::Reflect;
  if (flags.padding == "replicate") options.padding = Padding::Replicate;
  if (flags.padding == "circular") options.padding = Padding::Circular;
  if (!flags.scan.empty()) options.scan = ScanFile(flags.scan).options;
  return options;
}

// For `kiln inspect`. Paths are left out, so that the module's bytes do not depend on them.
std::vector<std::pair<std::string, std::string>> recordOf(const CompileFlags& flags) {
  std::vector<std::pair<std::string, std::string>> record = {{"-O", std::to_string(flags.level)}};
  for (const std::string& value : flags.inputShapes) record.emplace_back("--input-shape", value);
  for (const std::string& value : flags.dims) record.emplace_back("--dim", value);
  for (const std::string& value : flags.constants)
    record.emplace_back("--const", value.substr(0, endOfName(value)));
  for (const std::string& value : flags.disabledPasses) record.emplace_back("--disable-pass", value);
  for (const std::string& value : flags.forcedImpls) record.emplace_back("--force-impl", value);
  for (const std::string& value : flags.keptInFp32) record.emplace_back("--keep-fp32", value);
  if (!flags.seedInput.empty()) record.emplace_back("--seed-input", flags.seedInput);
  if (flags.maxWeightGrowth > 0)
    record.emplace_back("--max-weight-growth", fmt::format("{}", flags.maxWeightGrowth));
  if (flags.typicalThreads > 0)
    record.emplace_back("--typical-threads", std::to_string(flags.typicalThreads));
  if (flags.plainWeights) record.emplace_back("--plain-weights", "");
  const WindowFlags& windows = flags.windows;
  if (!windows.package.empty()) record.emplace_back("--window", windows.package);
  if (windows.overlap) record.emplace_back("--overlap", fmt::format("{}", *windows.overlap));
  if (!windows.blend.empty()) record.emplace_back("--blend", windows.blend);
  if (!windows.mirroredAxes.empty()) record.emplace_back("--mirror", join(windows.mirroredAxes, ","));
  record.insert(record.end(), windows.ensemble.size(), {"--ensemble", ""});
  if (windows.argmax) record.emplace_back("--argmax", "");
  if (!windows.padding.empty()) record.emplace_back("--padding", windows.padding);
  if (windows.paddingValue) record.emplace_back("--padding-value", fmt::format("{}", *windows.paddingValue));
  if (!windows.scan.empty()) record.emplace_back("--scan", ScanFile(windows.scan).text);
  return record;
}

CompileOptions optionsFor(const CompileFlags& flags) {
  CompileOptions options{.target = flags.target,
                         .arch = flags.arch,
                         .os = flags.os,
                         .precision = flags.precision,
                         .typicalThreads = flags.typicalThreads,
                         .import = importOptions(flags),
                         .level = flags.level,
                         .disabledPasses = flags.disabledPasses,
                         .selection = {.forced = flags.forcedImpls, .keptInFp32 = flags.keptInFp32},
                         .plainWeights = flags.plainWeights,
                         .module = {.buildOptions = recordOf(flags)},
                         .dumpDir = flags.dumpDir,
                         .cacheDir = flags.cacheDir,
                         .windows = windowOptions(flags.windows)};
  if (flags.maxWeightGrowth > 0) options.selection.maxWeightGrowth = flags.maxWeightGrowth;
  return options;
}

// A module for Windows is compiled on another machine, and must run well on any PC.
constexpr const char* kWindowsCpus = "x86-64,x86-64-v3,x86-64-v4";

/// From the one with the fewest extensions to the one with the most.
std::vector<std::string> listedCpus(const std::string& arch, const std::string& precision) {
  std::vector<std::string> names = split(arch, ',');
  const auto cpuOf = [&](const std::string& name) { return makeTarget("cpu", name, precision).cpu; };
  std::ranges::sort(names, {},
                    [&](const std::string& name) { return std::pair(cpuOf(name).features.size(), name); });
  for (size_t i = 1; i < names.size(); ++i) {
    if (names[i - 1].empty() || names[i].empty()) fail("--arch {} has an empty name in it", arch);
    if (cpuOf(names[i]).triple() != cpuOf(names[0]).triple())
      fail("{} and {} cannot share a module; compile one for each", names[0], names[i]);
    for (size_t j = 0; j < i; ++j) {
      if (cpuOf(names[i]).features == cpuOf(names[j]).features)
        fail("a module cannot tell {} from {} by their instructions; list only one", names[j], names[i]);
    }
  }
  return names;
}

}  // namespace

std::vector<CompileOptions> toVariants(const CompileFlags& flags) {
  const CompileOptions options = optionsFor(withoutTvmSpellings(flags));
  std::vector<CompileOptions> variants;
  if (options.target == "cpu") {
    const bool isForAnyPc = options.os == "windows" && options.arch.empty();
    for (const std::string& cpu : listedCpus(isForAnyPc ? kWindowsCpus : options.arch, options.precision))
      variants.emplace_back(options).arch = cpu;
    return variants;
  }
  const Target target = targetOf(options);
  for (const GpuFamily family : kGpuFamilies) {
    if (!familyIn(target.gpu, family)) continue;
    variants.emplace_back(options).family = family;
    tune::followBuiltInRecords(variants.back());
  }
  if (variants.empty()) variants.push_back(options);
  return variants;
}

CompileOptions variantForThisGpu(const std::vector<CompileOptions>& variants) {
  if (variants.size() == 1) return variants[0];
  const int installed = installedCudaArchitecture();
  return std::ranges::max(variants, {}, [&](const CompileOptions& variant) {
    int newest = 0;
    for (const int architecture : targetOf(variant).gpu.architectures)
      newest = architecture <= installed ? architecture : newest;
    return newest;
  });
}

CompileOptions toOptions(const CompileFlags& flags) {
  const std::vector<CompileOptions> variants = toVariants(flags);
  if (variants[0].family && (variants.size() == 1 || installedCudaArchitecture() > 0))
    return variantForThisGpu(variants);
  if (variants[0].family) {  // The GPU that will run it may be of any family.
    CompileOptions joint = variants[0];
    joint.family.reset();
    tune::followBuiltInRecords(joint);
    return joint;
  }
  if (variants.size() > 1) fail("this command takes one CPU at a time; give --arch {}", variants[0].arch);
  return variants[0];
}

std::map<std::string, int64_t> pinnedSizes(const std::vector<std::string>& dims) {
  std::map<std::string, int64_t> pinned;
  for (const std::string& text : dims) {
    const auto [name, sizes] = NamedSizes(text, ':', "--dim", "batch=8");
    if (sizes.size() != 1) fail("--dim {} needs one size", text);
    pinned[name] = sizes[0];
  }
  return pinned;
}

std::map<std::string, std::string> constantFiles(const CompileFlags& flags) {
  std::map<std::string, std::string> files;
  for (const std::string& text : flags.constants) {
    const size_t equals = endOfName(text);
    if (equals == std::string::npos) fail("cannot read --const {}; write it like axes=axes.npy", text);
    files[text.substr(0, equals)] = text.substr(equals + 1);
  }
  return files;
}

std::unique_ptr<tune::RecordedChoices> followRecords(const RecordFlags& flags, CompileOptions& options,
                                                     tune::Warn warn) {
  if (flags.path.empty()) return nullptr;
  return std::make_unique<tune::RecordedChoices>(flags.path, flags.required, options, std::move(warn));
}

}  // namespace kiln::cli
