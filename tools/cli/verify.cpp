// kiln verify
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "lib/debug/verifier.h"
#include "lib/driver/windows.h"
#include "lib/module/guessed_sizes.h"
#include "lib/module/module_file.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"
#include "lib/target/cpu_spec.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/display.h"
#include "tools/cli/own_files.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;
using Operations = std::vector<KernelSummary>;

constexpr std::string_view kBlindSpot =
    "the reference shares Kiln's importer, so this cannot show a misread ONNX op; for that, verify a test "
    "folder "
    "with outputs from another engine";

std::string describe(const WrongElement& element) {
  return fmt::format("{:.7g} at [{}], where {:.7g} is right", element.actual, join(element.index, ", "),
                     element.expected);
}

void printOutputs(const std::string& title, const Verdict& verdict) {
  for (const OutputError& output : verdict.outputs) {
    std::string finding = fmt::format("error {:.2g}", output.error);
    if (output.shape != output.expectedShape)
      finding =
          fmt::format("shape [{}], not [{}]", join(output.shape, ", "), join(output.expectedShape, ", "));
    if (output.differsByTies) finding += ", from rounding ties; each kernel is right on its own inputs";
    if (output.nonFinite > 0) finding += fmt::format(", and {} NaNs or infinities", output.nonFinite);
    fmt::print("{} {}: output {} has {}\n", output.passes ? "ok  " : "FAIL", title, displayName(output.name),
               finding);
  }
}

void printFirstWrong(const KernelError& wrong, const Operations& operations, double allowed) {
  const KernelSummary& operation = operations[wrong.kernel];
  std::vector<Row> rows = {{"  impl", operation.impl + " " + operation.config},
                           {"  ONNX nodes", join(operation.nodes, ", ", displayName)},
                           {"  result", fmt::format("{} {}[{}]", displayName(wrong.tensor),
                                                    nameOf(wrong.dtype), join(wrong.actual.shape(), ", "))},
                           {"  own error", fmt::format("{:.2g}, of {:.2g} allowed", wrong.error, allowed)},
                           wrong.firstNonFinite ? Row{"  first NaN or inf", describe(*wrong.firstNonFinite)}
                                                : Row{"  worst element", describe(wrong.worst)}};
  for (const int kernel : wrong.unseen)
    rows.push_back({"  or else", operations[kernel].name + ", which feeds it and cannot be measured alone"});
  fmt::print("\nThe first kernel that diverges is {}\n", operation.name);
  printTable(rows, "ll");
}

void printKernels(const std::vector<KernelError>& kernels, const Operations& operations) {
  std::vector<Row> rows = {{"own error", "kernel", "impl", "ONNX nodes"}};
  for (const KernelError& kernel : kernels) {
    const KernelSummary& operation = operations[kernel.kernel];
    rows.push_back({fmt::format("{:.2g}", kernel.error), operation.name, operation.impl,
                    join(operation.nodes, ", ", displayName)});
  }
  printTable(rows, "rlll");
}

/// Those with no figure of their own, and why.
std::vector<std::pair<int, std::string>> unmeasuredKernels(const Verdict& verdict,
                                                           const Operations& operations) {
  std::vector<std::pair<int, std::string>> unmeasured;
  for (int i = 0; i < std::ssize(operations); ++i) {
    if (std::ranges::count(verdict.kernels, i, &KernelError::kernel) > 0) continue;
    const auto heir = std::ranges::find_if(
        verdict.kernels, [&](const KernelError& kernel) { return std::ranges::count(kernel.unseen, i) > 0; });
    unmeasured.emplace_back(i, heir != verdict.kernels.end()
                                   ? "its error counts in " + operations[heir->kernel].name
                                   : "it did not run, or its result is no tensor of the model");
  }
  return unmeasured;
}

void printUnmeasured(const Verdict& verdict, const Operations& operations) {
  std::vector<Row> rows;
  for (const auto& [kernel, reason] : unmeasuredKernels(verdict, operations))
    rows.push_back({"  " + operations[kernel].name, operations[kernel].impl, reason});
  if (!rows.empty()) fmt::print("\nNot measured alone:\n");
  printTable(rows, "lll");
}

std::vector<KernelError> leastAccurate(std::vector<KernelError> kernels) {
  constexpr size_t kShown = 5;
  std::ranges::sort(kernels, std::greater(), &KernelError::error);
  kernels.resize(std::min(kernels.size(), kShown));
  return kernels;
}

void printDiagnosis(const Verdict& verdict, const Compilation& compiled, const VerifyArguments& arguments) {
  const Operations& operations = compiled.plan.kernels;
  const KernelError* wrong = verdict.firstWrong();
  const bool isLowered = precisionUsedBy(compiled.plan, compiled.variant().target) != Precision::Fp32;
  if (wrong != nullptr) {
    printFirstWrong(*wrong, operations, verdict.allowedOf(*wrong));
  } else if (!verdict.passes()) {
    fmt::print(
        "\nNo kernel alone is further than {:.2g} from the reference evaluator. Either small errors\n"
        "add up, or the expected outputs are not this model's.\n",
        verdict.tolerance);
  }
  if (arguments.kernels) {
    fmt::print("\n");
    printKernels(verdict.kernels, operations);
    printUnmeasured(verdict, operations);
  } else if (!verdict.passes() && (wrong == nullptr || isLowered)) {
    fmt::print("\nThe kernels that lose the most accuracy:\n");
    printKernels(leastAccurate(verdict.kernels), operations);
  }
  if (!verdict.passes() && isLowered)
    fmt::print(
        "\nTo exempt a conv or matmul from --precision, add --keep-fp32 NODE. To keep every tensor\n"
        "between kernels in f32, as values beyond 65,504 need in fp16, add --disable-pass narrow-storage.\n");
}

// JSON has no NaN or infinity.
Json figure(double value) { return std::isfinite(value) ? Json(value) : Json(fmt::format("{}", value)); }

Json toJson(const WrongElement& element) {
  return {
      {"index", element.index}, {"actual", figure(element.actual)}, {"expected", figure(element.expected)}};
}

Json toJson(const KernelError& kernel, const Operations& operations) {
  const KernelSummary& operation = operations[kernel.kernel];
  Json unseen = Json::array();
  for (const int other : kernel.unseen) unseen.push_back(operations[other].name);
  return {{"name", operation.name},
          {"impl", operation.impl},
          {"nodes", operation.nodes},
          {"tensor", kernel.tensor},
          {"error", figure(kernel.error)},
          {"worst", toJson(kernel.worst)},
          {"first_non_finite", kernel.firstNonFinite ? toJson(*kernel.firstNonFinite) : Json()},
          {"also_covers", unseen}};
}

Json toJson(const Verdict& verdict, const Operations& operations) {
  Json result = {{"passed", verdict.passes()}, {"tolerance", verdict.tolerance}};
  for (const OutputError& output : verdict.outputs) {
    result["outputs"].push_back({{"name", output.name},
                                 {"passed", output.passes},
                                 {"error", figure(output.error)},
                                 {"from_ties", output.differsByTies},
                                 {"non_finite", output.nonFinite}});
  }
  if (const KernelError* wrong = verdict.firstWrong())
    result["first_wrong_kernel"] = toJson(*wrong, operations);
  for (const KernelError& kernel : verdict.kernels) result["kernels"].push_back(toJson(kernel, operations));
  if (verdict.kernels.empty()) return result;
  for (const auto& [kernel, reason] : unmeasuredKernels(verdict, operations))
    result["unmeasured_kernels"].push_back({{"name", operations[kernel].name}, {"reason", reason}});
  return result;
}

void warn(const std::string& message) { fmt::print(stderr, "warning: {}\n", message); }

/// The first stays in any case, so that a list of which nothing runs here does not pass.
std::vector<CompileOptions> runnableVariants(const CompileFlags& flags) {
  std::vector<CompileOptions> variants = toVariants(flags);
  for (CompileOptions& options : variants) options.import.repeatsDraws = true;
  if (variants[0].family) return {variantForThisGpu(variants)};
  std::vector<CompileOptions> runnable;
  for (const CompileOptions& options : variants) {
    if (runnable.empty() ||
        std::ranges::includes(hostCpu().features,
                              makeTarget("cpu", options.arch, options.precision).cpu.features)) {
      runnable.push_back(options);
    } else {
      warn(fmt::format("this CPU cannot run the code for {}, which stays unchecked", options.arch));
    }
  }
  return runnable;
}

Module loadChecked(const std::string& path) {
  try {
    return Module(path);
  } catch (const UserError& error) {
    if (readModuleInfo(path).cudaArchitectures.empty()) throw;
    fail(
        "{}\nnote: with no GPU, the test driver runs the module; in a checkout of Kiln, run "
        "`tools/bootstrap build cuda_sim` and set LD_LIBRARY_PATH=build/cuda-sim",
        error.what());
  }
}

class VerifyCommand {
 public:
  explicit VerifyCommand(const VerifyArguments& arguments)
      : arguments_(arguments), variants_(runnableVariants(arguments.flags)) {}

  int run() {
    for (const std::string& path : arguments_.models) {
      try {
        if (looksLikeModule(path)) {
          verifyModule(path);
          continue;
        }
        for (const CompileOptions& options : variants_) verifyModel(path, options);
      } catch (const UserError& error) {  // The other models still get their turn.
        fmt::print(stderr, "error: {}\n", error.what());
        results_.push_back({{"model", path}, {"passed", false}, {"message", error.what()}});
      }
    }
    const bool passed =
        std::ranges::all_of(results_, [](const Json& result) { return result["passed"] == true; });
    Json report = {{"passed", passed}, {"results", results_}};
    if (usedReference_) report["unchecked"] = kBlindSpot;
    if (usedReference_ && !arguments_.json) fmt::print("note: {}\n", kBlindSpot);
    if (arguments_.json) fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
    return passed ? kSuccess : kBadInput;
  }

 private:
  void verifyModule(const std::string& path) {
    const Checked checked = verifyChecksums(path);
    if (checked != Checked::Everything) fail("{}: {}", path, toString(checked));
    results_.push_back({{"model", path}, {"against", "checksums"}, {"passed", true}});
    if (!arguments_.json)
      fmt::print("ok   {}: {}; to check its answers, verify the ONNX file\n", path, toString(checked));
  }

  void verifyModel(const std::string& path, CompileOptions options) {
    claimDumpFolder(options.dumpDir);
    std::error_code ignored;
    const bool isCase = std::filesystem::is_directory(path, ignored);
    const std::string modelPath = isCase ? path + "/model.onnx" : path;
    const TemporaryFolder folder;
    const auto records = followRecords(arguments_.records, options, warn);
    Compilation compiled(options);
    compiled.load(modelPath);
    Graph imported = clone(compiled.model.graph);
    requireEvaluable(imported, path);
    applyWindows(imported, options);
    compiled.runPasses();
    compiled.lower();
    compiled.write(folder.file("model.so"));
    Module module = loadChecked(folder.file("model.so"));

    const ModuleInfo& info = module.info();
    std::vector<DataSet> sets;
    if (isCase && arguments_.inputs.empty()) sets = readDataSets(path, info);
    Sizes guessed;
    if (sets.empty()) {
      const GivenInputs given = readInputs(info.inputs, arguments_.inputs);
      guessed = guessSizes(module, given);
      sets = {seededDataSet(imported, info.inputs, given, arguments_.seed, guessed)};
    }
    const double tolerance =
        arguments_.tolerance >= 0 ? arguments_.tolerance : defaultTolerance(imported, compiled);
    for (const DataSet& data : sets)
      verifyOn(data, {imported, compiled, module, tolerance}, guessed, path, modelPath);
  }

  static void requireEvaluable(const Graph& graph, const std::string& path) {
    for (const auto& node : graph.nodes) {
      for (const Graph& region : node->regions) requireEvaluable(region, path);
      if (!node->choice.impl.empty())
        fail("{}: the reference evaluator needs a graph from before select-implementations", path);
    }
  }

  void verifyOn(const DataSet& data, const Verifier& verifier, const Sizes& guessed, const std::string& path,
                const std::string& modelPath) {
    const std::string& target = verifier.module.info().target;
    const std::string title =
        fmt::format("{} ({}{})", path, data.name, variants_.size() > 1 ? " on " + target : "");
    const auto check = [&] { return verifier.check(data, arguments_.kernels); };
    const Verdict verdict = withContext(title, [&] { return blamingGuesses(guessed, check); });
    usedReference_ |= data.expected.empty();
    const Operations& operations = verifier.compiled.plan.kernels;
    results_.push_back({{"model", path},
                        {"target", target},
                        {"data", data.name},
                        {"against", data.expected.empty() ? "reference" : "files"}});
    if (!guessed.empty()) results_.back()["sizes"] = guessed;
    results_.back().update(toJson(verdict, operations));
    if (!arguments_.json) {
      printOutputs(title, verdict);
      printDiagnosis(verdict, verifier.compiled, arguments_);
    }
    if (arguments_.caseFolder.empty() || hasSavedCase_ || verdict.firstWrong() == nullptr) return;
    withContext("--save-case", [&] {
      verifier.saveFirstWrong(verdict, data, modelPath, variants_[0].import.constants, arguments_.caseFolder);
    });
    hasSavedCase_ = true;
    fmt::print(stderr, "saved the kernel's nodes and inputs in {}\n", arguments_.caseFolder);
  }

  const VerifyArguments& arguments_;
  const std::vector<CompileOptions> variants_;
  std::vector<Json> results_;
  bool hasSavedCase_ = false, usedReference_ = false;
};

}  // namespace

int verify(const VerifyArguments& arguments) { return VerifyCommand(arguments).run(); }

}  // namespace kiln::cli
