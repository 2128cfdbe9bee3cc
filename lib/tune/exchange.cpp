// Tuning for a device that has no compiler: trials go out as files, and their measurements come back.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/tune/tuner.h"

namespace kiln::tune {
namespace {

using Json = nlohmann::json;

constexpr const char* kListName = "/trials.json";

}  // namespace

void Tuner::exportTrials(int count) {
  Json list = {{"target", target_}, {"start", startOwners_}, {"trials", Json::array()}};
  for (const Workload& workload : workloads_) list["workloads"].push_back(workload.key);
  for (int number = 0; number < count; ++number) {
    const Changes changes = propose();
    if (changes.empty()) break;
    const std::string name = fmt::format("trial{}.so", number);
    // A result by this name is of an earlier trial, with other variants.
    std::filesystem::remove(options_.folder + "/" + name + ".json");
    Json& trial = list["trials"].emplace_back(Json{{"module", name}, {"owners", build(changes, name)}});
    trial["lowers_precision"] = precision_ != Precision::Fp32;
    for (const auto& [workload, variant] : changes) {
      trial["changes"].push_back(
          {{"workload", workload}, {"impl", variant.impl}, {"config", variant.config}});
      workloads_[workload].tried.try_emplace(variant);  // So that the next trial tries another.
    }
  }
  writeFile(options_.folder + kListName, list.dump());
}

void Tuner::importTrials() {
  const std::string path = options_.folder + kListName;
  try {
    const Json list = Json::parse(readFile(path));
    if (list.at("target") != target_ ||
        !std::ranges::equal(list.at("workloads").get<std::vector<std::string>>(), workloads_, {}, {},
                            &Workload::key)) {
      fail("{} was exported for another model or other flags", path);
    }
    startOwners_ = list.at("start").get<Owners>();
    for (const Json& trial : list.at("trials")) {
      const std::string module = options_.folder + "/" + trial.at("module").get<std::string>();
      if (!std::filesystem::exists(module + ".json")) {
        options_.warn(fmt::format("{} has no new result; run kiln-measure on it", module));
        continue;
      }
      precision_ = trial.at("lowers_precision") ? backend_->target.precision : Precision::Fp32;
      Changes changes;
      for (const Json& change : trial.at("changes")) {
        const size_t workload = change.at("workload");
        const Variant& variant = changes[workload] = {change.at("impl"), change.at("config").get<Config>()};
        if (workload >= workloads_.size() ||
            !isLegal(variant, *workloads_[workload].nodes[0], *backend_, options_.compile.selection)) {
          fail("{} lists a variant that is not legal; export again", path);
        }
      }
      for (const Measurement& measurement : readMeasurements(module)) {
        noticeDevice(measurement);
        if (const std::string failure = failureOf(measurement); !failure.empty()) {
          // Finding the one at fault would take another trip, so all that this trial tried are discarded.
          for (const auto& change : changes) blame({change}, failure);
          break;
        }
        record(changes, trial.at("owners").get<Owners>(), measurement);
      }
      // Counted twice, it would confirm itself.
      std::filesystem::rename(module + ".json", module + ".imported");
    }
  } catch (const Json::exception& error) {
    fail("{} is damaged: {}", path, error.what());
  }
}

}  // namespace kiln::tune
