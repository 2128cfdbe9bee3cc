#include "lib/driver/compiler.h"

#include <algorithm>
#include <chrono>

#include "lib/driver/backends.h"
#include "lib/driver/windows.h"
#include "lib/dump/dump_folder.h"
#include "lib/graph/text.h"
#include "lib/support/error.h"
#include "lib/support/file_formats.h"
#include "lib/support/output_file.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

std::vector<std::string> namesOf(const std::vector<Pass>& passes) {
  std::vector<std::string> names = {"import"};
  std::map<std::string, int> runs;
  for (const Pass& pass : passes) {
    const int run = ++runs[pass.name];
    names.push_back(run == 1 ? pass.name : fmt::format("{}.{}", pass.name, run));
  }
  return names;
}

size_t positionOf(const std::string& name, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    fail("no pass '{}' runs with these flags (see --list-passes){}", name, suggestion(name, names));
  return found - names.begin();
}

bool asksFor(const std::vector<std::string>& wanted, const std::string& name) {
  return std::ranges::count(wanted, name) > 0 || std::ranges::count(wanted, "all") > 0;
}

}  // namespace

// A mistyped flag is reported here, before a large model is read.
Compilation::Compilation(CompileOptions options, Tracing tracing)
    : options_(std::move(options)),
      tracing_(std::move(tracing)),
      backend_(makeBackend(options_)),
      passes_(pipeline(*backend_, options_)),
      names_(namesOf(passes_)) {
  for (const auto& wanted : {tracing_.printBefore, tracing_.printAfter}) {
    for (const std::string& name : wanted) {
      if (name != "all") positionOf(name, names_);
    }
  }
  if (!tracing_.stopAfter.empty()) positionOf(tracing_.stopAfter, names_);
  if (!options_.dumpDir.empty()) dump_ = std::make_unique<DumpFolder>(options_.dumpDir, tracing_.profile);
}

Compilation::~Compilation() = default;

void Compilation::load(const std::string& path) {
  step("import", [&] {
    if (!hasExtension(path, ".txt")) {
      model = importNetwork(path, options_);
      return;
    }
    const ImportOptions& import = options_.import;
    if (!import.inputShapes.empty() || !import.dims.empty() || !import.constants.empty())
      fail("{}: --input-shape, --dim and --const apply to ONNX files; edit the graph instead", path);
    ParsedModel parsed = readDumpedModel(path);
    model = std::move(parsed.model);
    passesDone_ = withContext(path, [&] { return positionOf(parsed.lastPass, names_); });
    if (!tracing_.stopAfter.empty() && positionOf(tracing_.stopAfter, names_) < passesDone_)
      fail("{}: the graph is already past '{}'", path, tracing_.stopAfter);
  });
  finishPass();
}

void Compilation::start(Model imported) {
  model = std::move(imported);
  finishPass();
}

void Compilation::runPasses() {
  while (passesDone_ < passes_.size() && names_[passesDone_] != tracing_.stopAfter) {
    const std::string& name = names_[passesDone_ + 1];
    if (asksFor(tracing_.printBefore, name)) print("before", name, names_[passesDone_]);
    step(name, [&] { passes_[passesDone_].run(model.graph); });
    ++passesDone_;
    finishPass();
  }
  if (dump_ && !tracing_.stopAfter.empty()) dump_->writeReport();
}

void Compilation::lower() {
  step("lower-to-plan", [&] { plan = lowerToPlan(model, *backend_, &sites); });
  step("finish-plan", [&] { backend_->finishPlan(plan); });
  step("plan-memory", [&] { planMemory(plan, backend_->traits.storageAlignment); });
  if (dump_) dump_->addPlan(plan, model.graph, sites);
  step("verify-plan", [&] { verify(plan); });
}

void Compilation::write(const std::string& modulePath) {
  generateCode();
  OutputFiles files;
  link(files, {variant()}, modulePath);
  files.commit();
}

void Compilation::generateCode(const std::string& suffix) {
  for (Function& kernel : plan.functions) kernel.name += suffix;
  DumpFile dumpSource;
  if (dump_)
    dumpSource = [&](const std::string& name, std::string_view text) { dump_->addSource(name, text); };
  step("generate-code",
       [&] { code_ = backend_->compile(plan, toIdentifier(options_.module.name), dumpSource); });
  if (dump_) dump_->writeReport();
}

std::string Compilation::link(OutputFiles& files, const std::vector<ModuleVariant>& variants,
                              const std::string& modulePath) {
  std::string metadata;
  step("link", [&] { metadata = addModule(files, variants, options_.module, modulePath); });
  return metadata;
}

void Compilation::step(const std::string& name, const std::function<void()>& action) {
  if (tracing_.announce) tracing_.announce(name);
  const auto start = std::chrono::steady_clock::now();
  try {
    action();
  } catch (const std::exception& error) {
    if (dump_) dump_->writeReport(fmt::format("{} failed: {}", name, error.what()));
    throw;
  }
  const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
  if (tracing_.timeSteps) fmt::print(stderr, "{:10.1f} ms  {}\n", elapsed.count(), name);
}

void Compilation::finishPass() {
  const std::string& name = names_[passesDone_];
  if (dump_) dump_->addGraph(passesDone_, name, model);
  if (asksFor(tracing_.printAfter, name) || name == tracing_.stopAfter) print("after", name, name);
  if (options_.verifyEach) verify(model.graph);
}

void Compilation::print(const char* when, const std::string& pass, const std::string& lastPass) const {
  fmt::print("# {} {}\n{}", when, pass, GraphText(model.graph).file(model.outputNames, lastPass));
}

std::vector<std::string> passNames(const CompileOptions& options) {
  return namesOf(pipeline(*makeBackend(options), options));
}

Plan compile(Model model, const CompileOptions& options, const std::string& modulePath) {
  Compilation compilation(options);
  compilation.start(std::move(model));
  compilation.runPasses();
  compilation.lower();
  compilation.write(modulePath);
  return std::move(compilation.plan);
}

}  // namespace kiln
