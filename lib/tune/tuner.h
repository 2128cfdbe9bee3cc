// The tuner measures candidates inside the whole model. A trial is the model compiled with a new variant for
// many workloads at once, and run in turn with the untuned module while each kernel is timed. So what is
// timed is the kernel that will ship, with its fused neighbours, its prepared weights, real data and the
// caches as they are.
#pragma once

#include "lib/tune/measurement.h"
#include "lib/tune/search.h"

namespace kiln::tune {

struct TuneOptions {
  CompileOptions compile;
  std::string recordsPath;
  /// Where the modules go: start.so, direct.so and the trials.
  std::string folder;
  /// This run tunes every `shards`th workload, from number `shard`.
  int shard = 0, shards = 1;
  /// Measures a trial module.
  std::function<Measurement(const std::string&)> measure;
  Warn warn;
};

/// The variants that a trial tries, by workload. The other workloads run their winners.
using Changes = std::map<size_t, Variant>;

class Tuner {
 public:
  /// Finds the workloads, and resumes from any records that the file already holds.
  Tuner(Model model, TuneOptions options);

  /// Writes the modules that every trial is compared with.
  void writeBaselines();
  /// Runs one trial, and records what it shows. False when nothing is left to try.
  bool step();
  /// Checks the winners together, and takes them back unless the model is right and no slower. Returns the
  /// model's time over the untuned one's.
  double finish();

  /// Writes trial modules for a device that has no compiler, and a list of what each tries.
  void exportTrials(int count);
  /// Records the results that `kiln-measure` left beside the exported trials.
  void importTrials();

  const std::vector<Workload>& workloads() const { return workloads_; }
  const Backend& backend() const { return *backend_; }
  /// The share of the workloads' time that the winners save.
  double gain() const;

  /// Set when the user interrupts, so that the trial which that killed is not held against its variants.
  std::function<bool()> interrupted = [] { return false; };

 private:
  /// For each kernel of a module, the workload that its time counts towards, or -1.
  using Owners = std::vector<int>;

  void findWorkloads();
  void resume();
  Changes propose();
  Owners build(const Changes& changes, const std::string& name);
  std::string failureOf(const Measurement& measurement) const;
  void noticeDevice(const Measurement& measurement);
  void record(const Changes& changes, const Owners& owners, const Measurement& measurement);
  void blame(const Changes& changes, const std::string& failure);
  void learnAndSave(std::vector<std::pair<size_t, Record>> findings);
  Record recordOf(Record::Kind kind, size_t workload, const Variant& variant) const;
  bool isMine(size_t workload) const {
    return static_cast<int>(workload) % options_.shards == options_.shard;
  }

  Model model_;
  TuneOptions options_;
  std::unique_ptr<Backend> backend_;
  Search search_;
  std::string target_, device_;
  std::vector<Workload> workloads_;
  std::map<size_t, Variant> saved_;
  Owners startOwners_;
  Precision precision_ = Precision::Fp32;  ///< That the module which was built last computes in.
  /// Halves of trials that failed, to find the variant at fault.
  std::vector<Changes> suspects_;
};

}  // namespace kiln::tune
