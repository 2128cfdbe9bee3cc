// kiln compile
#include <algorithm>
#include <array>
#include <filesystem>
#include <list>
#include <span>

#include "lib/driver/backends.h"
#include "lib/driver/compiler.h"
#include "lib/link/firmware_library.h"
#include "lib/module/module_info.h"
#include "lib/support/error.h"
#include "lib/support/file_formats.h"
#include "lib/support/output_file.h"
#include "lib/support/protected_files.h"
#include "lib/support/text.h"
#include "tools/cli/build_files.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/own_files.h"
#include "tools/cli/status_line.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

/// Python prefers NAME.so to a NAME.py beside it.
std::string shadowedScript(const std::string& module) {
  const fs::path script = fs::path(module).replace_extension(".py");
  std::error_code ignored;
  return module.ends_with(".so") && fs::exists(script, ignored) ? script : "";
}

/// A name that only Windows uses implies that system.
CompileFlags flagsOf(const CompileArguments& arguments) {
  CompileFlags flags = arguments.flags;
  if (flags.os.empty() && (hasExtension(arguments.output, ".dll") || hasExtension(arguments.output, ".lib")))
    flags.os = "windows";
  return flags;
}

/// The extensions that a module's name may have. The first is the default.
std::vector<std::string> moduleExtensions(Os os) {
  if (os == Os::Windows) return {".dll", ".lib", ".a"};
  return os == Os::None ? std::vector<std::string>{".a", ".so"} : std::vector<std::string>{".so", ".a"};
}

/// The compile for one of the CPUs or families of GPUs that --arch lists, or the only one.
struct Variant {
  Variant(CompileOptions options, const Tracing& tracing, const RecordFlags& recordFlags, tune::Warn warn)
      : records(followRecords(recordFlags, options, std::move(warn))), compilation(options, tracing) {}

  std::unique_ptr<tune::RecordedChoices> records;
  Compilation compilation;
};

class CompileCommand {
 public:
  CompileCommand(const CompileArguments& arguments, Os os)
      : arguments_(arguments),
        extensions_(moduleExtensions(os)),
        output_(arguments.output.empty() ? fs::path(arguments.model).stem().string() + extensions_[0]
                                         : arguments.output) {
    if (arguments.output.empty()) claimDefaultModule(output_);
    if (toIdentifier(arguments.name) != arguments.name)
      fail("--name must be a plain C identifier, such as {}", toIdentifier(arguments.name));
  }

  void run(const std::vector<CompileOptions>& variants) {
    if (variants[0].family) {
      addFamilies(variants);
    } else {
      for (const CompileOptions& options : variants) add(options, variants.size() > 1 ? options.arch : "");
    }
    if (!arguments_.stopAfter.empty()) return;
    report(write());
  }

 private:
  /// The first family's plan is the one that is printed. A printed graph holds that family's choices.
  void addFamilies(const std::vector<CompileOptions>& variants) {
    add(variants[0], "");
    if (!arguments_.stopAfter.empty() || hasExtension(arguments_.model, ".txt")) return;
    for (const CompileOptions& options : std::span(variants).subspan(1))
      add(options, smName(targetOf(options).gpu.architectures[0]));
  }

  /// `label` tells a variant from the others, if there are any.
  void add(CompileOptions options, const std::string& label) {
    const bool isGpu = options.family.has_value();
    options.module.name = arguments_.name;
    options.module.separateWeights = arguments_.separateWeights;
    options.module.flashBudget = arguments_.flashBudget;
    options.module.ramBudget = arguments_.ramBudget;
    options.module.soname = arguments_.soname;
    if (!label.empty() && !options.dumpDir.empty()) options.dumpDir += "/" + label;
    claimDumpFolder(options.dumpDir);
    const auto warn = [this](const std::string& message) { status_.print("warning: " + message); };
    Compilation& compilation = variants_
                                   .emplace_back(std::move(options), tracing(label, !isGpu || label.empty()),
                                                 arguments_.records, warn)
                                   .compilation;
    compilation.load(arguments_.model);
    // The inputs are known now, and a compile may be long.
    if (arguments_.stopAfter.empty()) checkOutputNames();
    compilation.runPasses();
    if (!arguments_.stopAfter.empty()) return;
    compilation.lower();
    compilation.generateCode(isGpu || label.empty() ? "" : "." + toIdentifier(label));
  }

  void checkOutputNames() const {
    std::ranges::for_each(std::array{output_, arguments_.manifest, arguments_.depfile}, requireReplaceable);
    requireHonestName(output_, "a module", extensions_);
    requireHonestName(arguments_.manifest, "a manifest", {".json", ".txt"});
  }

  Tracing tracing(const std::string& label, bool printsGraphs) {
    Tracing tracing{arguments_.printBefore, arguments_.printAfter, arguments_.stopAfter,
                    arguments_.timePasses, arguments_.profile};
    const bool printsAsItGoes = !tracing.printBefore.empty() || !tracing.printAfter.empty() ||
                                !tracing.stopAfter.empty() || tracing.timeSteps;
    if (!printsGraphs) tracing.printBefore = tracing.printAfter = {};
    if (printsAsItGoes) return tracing;
    tracing.announce = [this, label](const std::string& step) {
      status_.set(label.empty() ? step : fmt::format("{} for {}", step, label));
    };
    return tracing;
  }

  /// Returns the module's metadata.
  std::string write() {
    std::vector<ModuleVariant> all;
    for (const Variant& variant : variants_) all.push_back(variant.compilation.variant());
    OutputFiles files;
    std::string metadata = variants_.front().compilation.link(files, all, output_);
    if (!arguments_.manifest.empty() || !arguments_.depfile.empty()) {
      const Sources sources(arguments_);
      if (!arguments_.manifest.empty()) files.add(arguments_.manifest).write(manifestFor(metadata, sources));
      if (!arguments_.depfile.empty()) files.add(arguments_.depfile).write(depfileFor(output_, sources));
    }
    files.commit();
    return metadata;
  }

  void report(const std::string& metadata) {
    for (const Variant& variant : variants_) {
      if (!variant.records) continue;
      status_.print(fmt::format("tuning records cover {} of {} workloads", variant.records->covered(),
                                variant.records->workloads()));
    }
    std::error_code error;
    const auto bytes = static_cast<int64_t>(fs::file_size(output_, error));
    status_.print(fmt::format("wrote {} ({}{} kernels)", output_, error ? "" : displayBytes(bytes) + ", ",
                              variants_.front().compilation.plan.kernels.size()));
    if (const std::string script = shadowedScript(output_); !script.empty()) {
      status_.print(
          fmt::format("warning: Python will import {} in place of {}; give the module another name or folder",
                      output_, script));
    }
    const ModuleVariant first = variants_.front().compilation.variant();
    if (first.target.cpu.isBareMetal()) status_.print("it needs " + FirmwareNeeds(first).describe());
    if (first.target.device == Device::Cuda) {
      status_.print(fmt::format("it needs NVIDIA's driver for CUDA {}.0 or later",
                                parseModuleInfo(metadata).cudaDriver / 1000));
    }
  }

  const CompileArguments& arguments_;
  const std::vector<std::string> extensions_;
  const std::string output_;
  StatusLine status_;
  std::list<Variant> variants_;
};

}  // namespace

int compile(const CompileArguments& arguments) {
  const std::vector<CompileOptions> variants = toVariants(flagsOf(arguments));
  if (arguments.listPasses) {
    for (const std::string& name : passNames(variants[0])) fmt::print("{}\n", name);
  } else {
    CompileCommand(arguments, targetOf(variants[0]).cpu.os).run(variants);
  }
  return kSuccess;
}

}  // namespace kiln::cli
