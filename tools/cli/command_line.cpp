// Declares every subcommand and flag. CLI11 is slow to compile, so only this file includes it.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <memory>

#include "lib/support/text.h"
#include "tools/cli/commands.h"

namespace kiln::cli {
namespace {

constexpr int kMostThreads = 4096;

void declareCompileFlags(CLI::App& command, CompileFlags& flags) {
  const auto repeatable = [&](const char* name, std::vector<std::string>& values, const char* form,
                              const char* help) {
    command.add_option(name, values, help)->type_name(form)->allow_extra_args(false);
  };
  command.add_option(
      "--target", flags.target,
      "cpu (the default), cuda, opencl, adreno or cortex-m7; or as in TVM, \"llvm -mcpu=skylake-avx512\"");
  command.add_option(
      "--arch", flags.arch,
      "A list of LLVM CPU names or of sm_NN, or aarch64 (default: this machine's CPU; sm_75 and later)");
  command.add_option("--precision", flags.precision, "The narrowest arithmetic allowed in convs and matmuls")
      ->check(CLI::IsMember({"fp32", "tf32", "fp16", "bf16"}));
  repeatable("--input-shape", flags.inputShapes, "NAME=1x3x224x224", "Fix the shape of an input");
  repeatable("--input-shapes", flags.tvmInputShapes, "\"NAME:[1,3,224,224] ...\"", "The same, as in TVM");
  repeatable("--dim", flags.dims, "SYMBOL=N|MIN:TYPICAL:MAX", "Pin or bound a symbolic size");
  repeatable("--const", flags.constants, "NAME=FILE", "Make an input a constant");
  command
      .add_option("--seed-input", flags.seedInput,
                  "Add an int64 input that seeds the random ops, so that a run can be repeated")
      ->type_name("NAME");
  command
      .add_option("-O", flags.level, "0: no rewrites; 1: fusion; 2: schedules; 3: Winograd too (the default)")
      ->check(CLI::Range(0, 3));
  repeatable("--disable-pass", flags.disabledPasses, "NAME", "Skip a graph pass");
  repeatable("--keep-fp32", flags.keptInFp32, "NODE", "Exempt an ONNX node from --precision");
  repeatable("--force-impl", flags.forcedImpls, "NAME[:KNOB=N,...]",
             "Use an implementation wherever it is legal");
  command
      .add_option("--max-weight-growth", flags.maxWeightGrowth,
                  "Let Winograd make a layer's weights at most this many times as large")
      ->check(CLI::Range(1.0, 1e6));
  command
      .add_option(
          "--typical-threads", flags.typicalThreads,
          "Choose CPU schedules for this many threads (default: this machine's cores, or 2 with --arch)")
      ->check(CLI::Range(1, 4096));
  command.add_flag(
      "--plain-weights", flags.plainWeights,
      "Keep the module as small as the model: Winograd's weights are transformed when it is loaded");
  command
      .add_option("--dump-dir", flags.dumpDir,
                  "Write the graph after each pass, the plan, the generated code and report.html")
      ->type_name("DIR");
  command.add_option("--cache-dir", flags.cacheDir, "Keep compiled kernels for later compiles")
      ->type_name("DIR")
      ->envname("KILN_CACHE_DIR");
}

void declareWindowFlags(CLI::App& command, WindowFlags& flags) {
  auto* window =
      command
          .add_option("--window", flags.package,
                      "Take a volume of any size, and slide the model over it as this package does")
          ->check(CLI::IsMember({"nnunet", "monai"}));
  command
      .add_option("--overlap", flags.overlap,
                  "The share of a window that the next one covers (default: 0.5 for nnunet, 0.25 for monai)")
      ->needs(window);
  command
      .add_option("--blend", flags.blend,
                  "How to weigh a window's logits (default: gaussian for nnunet, constant for monai)")
      ->check(CLI::IsMember({"gaussian", "constant"}))
      ->needs(window);
  command.add_option("--mirror", flags.mirroredAxes, "Average over all flips of these spatial axes")
      ->type_name("0,1,2")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->needs(window);
  command.add_option("--ensemble", flags.ensemble, "Average with another model, such as a further fold")
      ->type_name("OTHER.onnx")
      ->allow_extra_args(false)
      ->needs(window);
  command.add_flag("--argmax", flags.argmax, "Return each position's label, in place of its logits")
      ->needs(window);
  command.add_option("--padding", flags.padding, "What fills a window past the volume (default: constant)")
      ->check(CLI::IsMember({"constant", "reflect", "replicate", "circular"}))
      ->needs(window);
  command.add_option("--padding-value", flags.paddingValue, "The constant (default: 0)")->needs(window);
  command
      .add_option("--scan", flags.scan,
                  "Take a scan and its spacing, prepare it as this file says, and return labels on its grid")
      ->type_name("FILE.json")
      ->needs(window);
}

void declareRecordFlags(CLI::App& command, RecordFlags& flags) {
  auto* records =
      command.add_option("--tuning-records", flags.path, "Follow what `kiln tune` found")->type_name("FILE");
  command.add_flag("--require-records", flags.required, "Fail if a workload has no tuning record")
      ->needs(records);
}

void declareOutputFlags(CLI::App& command, CompileArguments& arguments) {
  const auto file = [&](const char* flag, std::string& path, const char* help) {
    command.add_option(flag, path, help)->type_name("FILE");
  };
  file("-o,--output", arguments.output,
       "The module (default: the model's name with .so or .dll), or with .a or .lib a static library; the C "
       "header goes beside it");
  command
      .add_option("--os", arguments.flags.os,
                  "The system that runs the module (default: linux, or windows for -o NAME.dll or NAME.lib)")
      ->check(CLI::IsMember({"linux", "android", "windows"}));
  command.add_option("--name", arguments.name, "The prefix of the module's C names (default: model)");
  command.add_option("--soname", arguments.soname,
                     "The name by which programs that link the module look for it");
  command.add_flag("--separate-weights", arguments.separateWeights,
                   "Put the weights beside the module, in a .weights file that it maps");
  const auto budget = [&](const char* flag, int64_t& bytes, const char* help) {
    command.add_option(flag, bytes, help)
        ->transform(CLI::AsSizeValue(false).description(""))
        ->type_name("SIZE");
  };
  budget("--flash-budget", arguments.flashBudget,
         "For cortex-m7: refuse a model that needs more flash, such as 512KiB");
  budget("--ram-budget", arguments.ramBudget, "For cortex-m7: the same for RAM");
  file("--manifest", arguments.manifest, "Write the sources' hashes and the module's needs as JSON");
  file("--depfile", arguments.depfile, "Write the files that were read as a rule for Make or Ninja");
}

void declarePassFlags(CLI::App& command, CompileArguments& arguments) {
  const auto naming = [&](const char* flag, auto& passes, const char* help) {
    command.add_option(flag, passes, help)->type_name("PASS")->allow_extra_args(false);
  };
  command.add_flag("--list-passes", arguments.listPasses, "List the passes that these flags run, and stop");
  naming("--print-before", arguments.printBefore, "Print the graph before a pass, or before 'all'");
  naming("--print-after", arguments.printAfter, "Print the graph after a pass, or after 'all'");
  naming("--stop-after", arguments.stopAfter, "Print the graph after a pass, and write no module");
  command.add_flag("--time-passes", arguments.timePasses, "Say how long each step of the compile takes");
  command
      .add_option("--profile", arguments.profile,
                  "Colour the report's kernels by the output of `kiln bench --profile --json`")
      ->type_name("FILE")
      ->needs("--dump-dir");
}

void declare(CLI::App& command, CompileArguments& arguments) {
  CLI::Option* model = command.add_option("MODEL", arguments.model, "An ONNX file, or a dumped graph (.txt)");
  command.parse_complete_callback([model, &arguments] {
    if (model->empty() && !arguments.listPasses) throw CLI::RequiredError("MODEL");
  });
  declareOutputFlags(command, arguments);
  declareCompileFlags(command, arguments.flags);
  declareWindowFlags(command, arguments.flags.windows);
  declareRecordFlags(command, arguments.records);
  declarePassFlags(command, arguments);
  command.footer(R"(Examples:
  kiln compile unet.onnx --target cuda --arch sm_80,sm_90 --dim batch=1
  kiln compile unet.onnx --arch x86-64-v3,x86-64-v4 -o libunet.a --name unet
  kiln compile unet.onnx --os windows -o unet.dll
  kiln compile fold0.onnx --window nnunet --ensemble fold1.onnx --argmax
  kiln compile resnet.onnx --target "llvm -mcpu=skylake-avx512" --input-shapes "x:[1,3,224,224]")");
}

void declare(CLI::App& command, VerifyArguments& arguments) {
  command
      .add_option("MODEL", arguments.models,
                  "ONNX files, ONNX test folders with their expected outputs, or modules to compare with "
                  "their checksums")
      ->required();
  declareCompileFlags(command, arguments.flags);
  declareWindowFlags(command, arguments.flags.windows);
  declareRecordFlags(command, arguments.records);
  command.add_option("--input", arguments.inputs, "An input, as for `kiln run`; the others are seeded")
      ->type_name("NAME=FILE")
      ->allow_extra_args(false);
  command.add_option("--seed", arguments.seed, "For the inputs that are not given (default: 0)");
  command
      .add_option(
          "--tolerance", arguments.tolerance,
          "The largest relative error (default: 1e-4; 1e-2 if it computes in tf32 or fp16; 5e-2 in bf16)")
      ->check(CLI::Range(0.0, 1e6));
  command.add_flag("--kernels", arguments.kernels, "List every kernel's own error, even if the outputs pass");
  command
      .add_option("--save-case", arguments.caseFolder, "Save the first wrong kernel as an ONNX test folder")
      ->type_name("DIR")
      ->excludes("--window");
  command.add_flag("--json", arguments.json, "Print one JSON object");
  command.footer("Example: kiln verify unet.onnx --target cuda --precision fp16 --input x=scan.npy");
}

void declareModule(CLI::App& command, ModuleArguments& module) {
  command.add_option("MODULE", module.path, "A module that `kiln compile` wrote")->required();
  command
      .add_option("--input", module.inputs,
                  "An input, as .npy, .npz or ONNX .pb; or one .npz that holds them all")
      ->type_name("NAME=FILE")
      ->allow_extra_args(false);
  command.add_option("--threads", module.threads, "CPU threads (default: one for each usable core)")
      ->check(CLI::Range(1, kMostThreads));
  command.add_option("--device", module.device, "The number of the GPU (default: 0)");
  command.add_option("--platform", module.platform, "The number of the OpenCL platform (default: 0)");
}

void declare(CLI::App& command, TuneArguments& arguments) {
  command.add_option("MODEL", arguments.model, "An ONNX file")->required();
  command.add_option("-o,--output", arguments.records, "The records, which a rerun resumes and adds to")
      ->type_name("RECORDS.jsonl")
      ->required();
  declareCompileFlags(command, arguments.flags);
  command.add_option("--time", arguments.seconds, "How long to search (default: 300)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e7));
  command.add_option("--threads", arguments.threads, "CPU threads (default: one for each usable core)")
      ->check(CLI::Range(1, kMostThreads));
  command.add_option("--shard", arguments.shard, "Tune only the Ith of N parts of the workloads")
      ->type_name("I/N");
  auto* exporting = command
                        .add_option("--export", arguments.exportFolder,
                                    "Write trials for kiln-measure to run on another machine")
                        ->type_name("DIR");
  command.add_option("--trials", arguments.trials, "How many to export (default: 8)")
      ->check(CLI::Range(1, 10000))
      ->needs(exporting);
  command.add_option("--import", arguments.importFolder, "Record the results of exported trials")
      ->type_name("DIR")
      ->excludes(exporting);
  command.footer("Example: kiln tune unet.onnx --time 300 -o unet.jsonl");
}

void declare(CLI::App& command, RunArguments& arguments) {
  declareModule(command, arguments.module);
  command
      .add_option("-o,--output", arguments.output,
                  "Save the outputs, keyed by their names; or the only one, as .npy")
      ->type_name("OUT.npz");
  command.footer("Example: kiln run model.so --input image=cat.npy -o out.npz");
}

void declare(CLI::App& command, BenchArguments& arguments) {
  declareModule(command, arguments.module);
  command.add_option("--dim", arguments.dims, "A symbol's size in the inputs that are made up")
      ->type_name("SYMBOL=N")
      ->allow_extra_args(false);
  command.add_option("--seconds", arguments.seconds, "How long to measure (default: 2)")
      ->check(CLI::Range(0.0, 86400.0));
  command.add_flag("--profile", arguments.profile, "Time each kernel too");
  command.add_option("--trace", arguments.trace, "Save one run's kernels as a Chrome trace")
      ->type_name("FILE");
  command.add_flag("--json", arguments.json, "Print one JSON object");
  command.footer(R"(Inputs that are not given are seeded random numbers.
Example: kiln bench model.so --threads 4 --profile)");
}

void declare(CLI::App& command, InspectArguments& arguments) {
  command.add_option("FILE", arguments.path, "An ONNX file or a module")->required();
  command.add_flag("--json", arguments.json, "Print one JSON object");
  command.footer("Example: kiln inspect model.so --json");
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "kiln " KILN_VERSION);
    app_.require_subcommand(1);
    app_.footer(R"(Examples:
  kiln compile model.onnx --target cuda
  kiln run model.so --input x=x.npy -o out.npz
  kiln compile --help)");
  }

  template <typename Arguments>
  void add(const char* name, const char* summary, int (*action)(const Arguments&)) {
    CLI::App& command = *app_.add_subcommand(name, summary);
    const auto arguments = std::make_shared<Arguments>();
    declare(command, *arguments);
    command.final_callback([this, action, arguments] { status_ = action(*arguments); });
    names_.emplace_back(name);
  }

  int run(std::vector<std::string> words) {
    if (!words.empty() && !words[0].starts_with('-') && std::ranges::count(names_, words[0]) == 0) {
      return refuse(fmt::format("unknown command '{}'{}", words[0], suggestion(words[0], names_)));
    }
    try {
      std::ranges::reverse(words);
      app_.parse(words);
      return status_;
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      return refuse(error.what());
    }
  }

 private:
  static int refuse(const std::string& reason) {
    fmt::print(stderr, "error: {}\nRun with --help for the usage.\n", reason);
    return kBadUsage;
  }

  CLI::App app_{"Kiln compiles ONNX models ahead of time into self-contained modules.", "kiln"};
  std::vector<std::string> names_;
  int status_ = kSuccess;
};

}  // namespace

int dispatch(std::vector<std::string> words) {
  CommandLine commandLine;
  commandLine.add("compile", "Compile an ONNX model into a module", compile);
  commandLine.add("verify", "Compile a model and check its answers", verify);
  commandLine.add("tune", "Search for faster schedules on this machine", tune);
  commandLine.add("run", "Run a module once", run);
  commandLine.add("bench", "Time a module", bench);
  commandLine.add("inspect", "Describe a model or a module, without running it", inspect);
  return commandLine.run(std::move(words));
}

}  // namespace kiln::cli
