#include "lib/tune/tuner.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <utility>

#include "lib/driver/backends.h"
#include "lib/driver/compiler.h"
#include "lib/driver/pipeline.h"
#include "lib/graph/rewrite.h"
#include "lib/support/error.h"
#include "lib/support/statistics.h"
#include "lib/support/text.h"

namespace kiln::tune {
namespace {

// The seconds in each run of the kernels that belong to `workload`.
std::vector<double> secondsOf(const std::vector<std::vector<double>>& runs, const std::vector<int>& owners,
                              int workload) {
  std::vector<double> totals;
  for (const std::vector<double>& run : runs) {
    if (run.size() != owners.size())
      fail("a measurement is of another module than the one that was exported");
    double& total = totals.emplace_back(0);
    for (size_t kernel = 0; kernel < run.size(); ++kernel)
      total += owners[kernel] == workload ? run[kernel] : 0;
  }
  return totals;
}

std::vector<double> totalsOf(const std::vector<std::vector<double>>& runs) {
  std::vector<double> totals;
  for (const std::vector<double>& run : runs) totals.push_back(std::accumulate(run.begin(), run.end(), 0.0));
  return totals;
}

}  // namespace

Tuner::Tuner(Model model, TuneOptions options)
    : model_(std::move(model)),
      options_(std::move(options)),
      backend_(makeBackend(options_.compile)),
      search_(*backend_, options_.compile.selection),
      target_(targetKey(backend_->target)) {
  CompileOptions& compile = options_.compile;
  compile.selection = selectionOf(compile);
  const std::vector<Pass> passes = pipeline(*backend_, compile);
  const auto selection = std::ranges::find(passes, "select-implementations", &Pass::name);
  if (selection == passes.end()) fail("there is nothing to tune without schedules; use -O2 or -O3");
  // The passes up to selection run once, here. Trials start from what they leave.
  for (auto pass = passes.begin(); pass <= selection; ++pass) {
    pass->run(model_.graph);
    if (std::ranges::count(selection + 1, passes.end(), pass->name, &Pass::name) == 0)
      compile.disabledPasses.push_back(pass->name);
  }
  for (const Pass& pass : passes) {
    if (pass.sharesKernels) compile.disabledPasses.push_back(pass.name);
  }
  compile.selection.forced.clear();
  compile.selection.recorded = nullptr;
  compile.module.writeHeader = false;
  findWorkloads();
  resume();
}

void Tuner::findWorkloads() {
  std::vector<std::string>& keptInFp32 = options_.compile.selection.keptInFp32;
  const std::vector<std::string> keptNodes = std::exchange(keptInFp32, {});
  forEachGraph(model_.graph, [&](Graph& graph) {
    for (const auto& node : graph.nodes) {
      const std::vector<std::string> origins = std::exchange(node->origins, {});
      if (node->choice.config.empty()) continue;
      const std::string key = workloadKey(*node);
      auto workload = std::ranges::find(workloads_, key, &Workload::key);
      if (workload == workloads_.end()) {
        workloads_.push_back({.key = key,
                              .name = origins.empty() ? key : origins[0],
                              .start = {node->choice.impl, node->choice.config}});
        workload = workloads_.end() - 1;
      }
      workload->nodes.push_back(node.get());
      workload->seconds +=
          backend_->implementationOf(*node)->seconds(*node, node->choice.config, backend_->target);
      // Origins follow a node through every pass, so they tell which kernels a workload became.
      node->origins = {std::to_string(workload - workloads_.begin())};
      if (std::ranges::find_first_of(origins, keptNodes) != origins.end())
        keptInFp32.push_back(node->origins[0]);
    }
  });
}

void Tuner::resume() {
  if (!std::filesystem::exists(options_.recordsPath)) return appendRecords(options_.recordsPath, {});
  for (const Record& record : readRecords(options_.recordsPath, target_, options_.warn)) {
    if (record.target != target_) continue;
    if (!record.device.empty()) device_ = record.device;
    const auto workload = std::ranges::find(workloads_, record.workload, &Workload::key);
    if (workload == workloads_.end() ||
        (record.threads != 0 && record.threads != tunedThreads(backend_->target)))
      continue;
    if (record.kind == Record::Kind::Kept) {
      saved_[workload - workloads_.begin()] = record.variant;
      continue;
    }
    const bool comparable = record.kind == Record::Kind::Failed || record.start == toString(workload->start);
    if (comparable && isLegal(record.variant, *workload->nodes[0], *backend_, options_.compile.selection))
      search_.learn(*workload, record);
  }
}

Tuner::Owners Tuner::build(const Changes& changes, const std::string& name) {
  for (size_t i = 0; i < workloads_.size(); ++i) {
    const Variant& variant = changes.contains(i) ? changes.at(i) : workloads_[i].winner();
    for (Node* node : workloads_[i].nodes) node->choice = {variant.impl, variant.config};
  }
  const Plan plan =
      compile({clone(model_.graph), model_.outputNames}, options_.compile, options_.folder + "/" + name);
  precision_ = precisionUsedBy(plan, backend_->target);
  // A kernel with no workload of its own may be a prologue that the next one's variant left unfused.
  Owners owners(plan.kernels.size());
  int next = -1;
  for (size_t i = owners.size(); i-- > 0;) {
    if (!plan.kernels[i].nodes.empty()) next = std::stoi(plan.kernels[i].nodes.back());
    owners[i] = next;
  }
  return owners;
}

void Tuner::writeBaselines() {
  Changes start;
  for (size_t i = 0; i < workloads_.size(); ++i) start[i] = workloads_[i].start;
  startOwners_ = build(start, "start.so");

  // The answers to check against come from direct algorithms, whose error is small beside the bound.
  Model direct{clone(model_.graph), model_.outputNames};
  forEachGraph(direct.graph, [](Graph& graph) {
    for (const auto& node : graph.nodes) node->choice = {};
  });
  CompileOptions options = options_.compile;
  options.selection.maxWeightGrowth = 1;
  std::erase(options.disabledPasses, "select-implementations");
  compile(std::move(direct), options, options_.folder + "/direct.so");
}

Changes Tuner::propose() {
  double total = 0;
  for (const Workload& workload : workloads_) total += workload.seconds;
  // A workload with a third of the average share of the time, or more, takes part in every trial.
  const double enough = total / std::ssize(workloads_) / 3;
  Changes changes;
  for (const bool choosy : {true, false}) {
    for (size_t i = 0; i < workloads_.size(); ++i) {
      if (!isMine(i) || (choosy && !search_.chance(workloads_[i].seconds / enough))) continue;
      if (const auto variant = search_.propose(workloads_[i])) changes[i] = *variant;
    }
    if (!changes.empty()) break;
  }
  return changes;
}

std::string Tuner::failureOf(const Measurement& measurement) const {
  // Less than the whole bound, since the direct module has an error of its own.
  const double bound = 0.8 * errorBoundOf(precision_);
  if (!measurement.failure.empty() || measurement.trialError <= std::max(bound, measurement.startError))
    return measurement.failure;
  return fmt::format("the model's error would be {:.2g}", measurement.trialError);
}

bool Tuner::step() {
  Changes changes;
  if (suspects_.empty()) {
    changes = propose();
  } else {
    changes = std::move(suspects_.back());
    suspects_.pop_back();
  }
  if (changes.empty()) return false;
  Owners owners;
  try {
    owners = build(changes, "trial.so");
  } catch (const InternalError& error) {
    blame(changes, fmt::format("it did not compile: {}", error.what()));
    return true;
  }
  const Measurement measurement = options_.measure(options_.folder + "/trial.so");
  if (!interrupted()) record(changes, owners, measurement);
  return true;
}

Record Tuner::recordOf(Record::Kind kind, size_t workload, const Variant& variant) const {
  return {.kind = kind,
          .target = target_,
          .workload = workloads_[workload].key,
          .variant = variant,
          .start = toString(workloads_[workload].start),
          .threads = tunedThreads(backend_->target),
          .device = device_};
}

void Tuner::blame(const Changes& changes, const std::string& failure) {
  if (changes.size() > 1) {
    const auto middle = std::next(changes.begin(), std::ssize(changes) / 2);
    suspects_.insert(suspects_.end(), {Changes(changes.begin(), middle), Changes(middle, changes.end())});
    return;
  }
  const auto& [workload, variant] = *changes.begin();
  options_.warn(fmt::format("discarded {} for {}: {}", toString(variant), workloads_[workload].key, failure));
  Record failed = recordOf(Record::Kind::Failed, workload, variant);
  failed.failure = failure;
  learnAndSave({{workload, failed}});
}

void Tuner::noticeDevice(const Measurement& measurement) {
  if (!measurement.device.empty()) {
    if (!device_.empty() && device_ != measurement.device) {
      fail("{} holds records of the device {}, and this one is {}; give -o another file",
           options_.recordsPath, quote(device_), quote(measurement.device));
    }
    device_ = measurement.device;
  }
  if (!measurement.simulated || target_.ends_with(" simulated")) return;
  options_.warn(
      "the device is a simulator, so these records are marked as such and no compile will use them");
  target_ += " simulated";
}

void Tuner::record(const Changes& changes, const Owners& owners, const Measurement& measurement) {
  noticeDevice(measurement);
  if (const std::string failure = failureOf(measurement); !failure.empty()) return blame(changes, failure);
  std::vector<std::pair<size_t, Record>> findings;
  for (size_t i = 0; i < workloads_.size(); ++i) {
    const std::vector<double> before = secondsOf(measurement.start, startOwners_, static_cast<int>(i));
    workloads_[i].seconds = std::max(median(before), 1e-9);
    if (!changes.contains(i)) continue;
    const Ratio ratio = pairedRatio(secondsOf(measurement.trial, owners, static_cast<int>(i)), before);
    Record& trial = findings.emplace_back(i, recordOf(Record::Kind::Trial, i, changes.at(i))).second;
    trial.ratio = ratio.value;
    trial.noise = ratio.noise;
  }
  learnAndSave(findings);
}

void Tuner::learnAndSave(std::vector<std::pair<size_t, Record>> findings) {
  std::vector<Record> records;
  for (auto& [workload, finding] : findings) {
    search_.learn(workloads_[workload], finding);
    records.push_back(std::move(finding));
  }
  for (size_t i = 0; i < workloads_.size(); ++i) {
    const Variant& winner = workloads_[i].winner();
    // A record from another start stands until this run has evidence of its own.
    const bool stands =
        saved_.contains(i) &&
        (saved_[i] == winner || (winner == workloads_[i].start && !workloads_[i].tried.contains(saved_[i])));
    if (!isMine(i) || stands) continue;
    records.push_back(recordOf(Record::Kind::Kept, i, saved_[i] = winner));
    records.back().ratio = workloads_[i].winningRatio();
  }
  appendRecords(options_.recordsPath, records);
}

double Tuner::finish() {
  if (gain() == 0) return 1;
  build({}, "trial.so");
  // A few runs decide little on a busy machine, so it measures on while the answer is in doubt.
  constexpr int kMostMeasurements = 5;
  std::vector<double> tuned;
  std::vector<double> untuned;
  std::string failure;
  for (int round = 1; failure.empty(); ++round) {
    const Measurement measurement = options_.measure(options_.folder + "/trial.so");
    failure = failureOf(measurement);
    if (!failure.empty()) break;
    std::ranges::copy(totalsOf(measurement.trial), std::back_inserter(tuned));
    std::ranges::copy(totalsOf(measurement.start), std::back_inserter(untuned));
    const Ratio ratio = pairedRatio(tuned, untuned);
    const bool isLast = round == kMostMeasurements;
    if (ratio.value + (isLast ? 0 : 2 * ratio.noise) < 1) return ratio.value;
    if (isLast) failure = fmt::format("the model takes {:.2f} times as long", ratio.value);
  }
  if (interrupted()) return 1 - gain();
  options_.warn(fmt::format("the winners do not hold up together, so the defaults stay: {}", failure));
  while (gain() > 0) {
    std::vector<std::pair<size_t, Record>> findings;
    for (size_t i = 0; i < workloads_.size(); ++i) {
      if (workloads_[i].winner() == workloads_[i].start) continue;
      Record failed = recordOf(Record::Kind::Failed, i, workloads_[i].winner());
      failed.failure = failure;
      findings.emplace_back(i, std::move(failed));
    }
    learnAndSave(findings);
  }
  return 1;
}

double Tuner::gain() const {
  double total = 0;
  double saved = 0;
  for (const Workload& workload : workloads_) {
    total += workload.seconds;
    saved += workload.seconds * (1 - workload.winningRatio());
  }
  return total > 0 ? saved / total : 0;
}

}  // namespace kiln::tune
