#include "lib/estimate/work_shares.h"

#include <algorithm>

#include "lib/runtime/format.h"

namespace kiln {
namespace {

std::vector<const step::Launch*> launchesIn(const Steps& steps) {
  std::vector<const step::Launch*> launches;
  walk(steps, [&](const Step& step) {
    if (const auto* launch = std::get_if<step::Launch>(&step)) launches.push_back(launch);
  });
  return launches;
}

}  // namespace

bool isWatched(const Step& step) {
  const auto* loop = std::get_if<step::While>(&step);
  return loop != nullptr && loop->trips.has_value();
}

// An operation's launches take equal parts of its work.
WorkShares::WorkShares(const Plan& plan) {
  constexpr double kFlopsPerByte = 10;  // Roughly a processor's arithmetic over its bandwidth.
  const auto watched = std::ranges::find_if(plan.steps, isWatched);
  const std::vector<const step::Launch*> launches =
      launchesIn(watched == plan.steps.end() ? plan.steps : std::get<step::While>(*watched).body);
  std::vector<int> counts(plan.kernels.size());
  for (const step::Launch* launch : launches) ++counts.at(launch->kernel);
  std::vector<double> done = {0};
  for (const step::Launch* launch : launches) {
    const KernelSummary& operation = plan.kernels[launch->kernel];
    const double work = std::max(operation.flops + kFlopsPerByte * operation.bytes, 1.0);
    done.push_back(done.back() + work / counts[launch->kernel]);
  }
  const auto share = [&](size_t i) {
    return static_cast<int32_t>(done[i] / done.back() * format::kWholeRun);
  };
  for (size_t i = 0; i < launches.size(); ++i) spans_[launches[i]] = {share(i), share(i + 1)};
}

WorkShares::Span WorkShares::of(const step::Launch& launch) const {
  const auto found = spans_.find(&launch);
  return found != spans_.end() ? found->second : Span{};
}

int32_t WorkShares::of(const Steps& steps) const {
  const std::vector<const step::Launch*> launches = launchesIn(steps);
  return launches.empty() ? 0 : of(*launches.back()).after - of(*launches.front()).before;
}

Expr WorkShares::repeatedIn(const Step& step) const {
  if (!isWatched(step)) return 0;
  const auto& loop = std::get<step::While>(step);
  Expr trip = of(loop.body);
  for (const Step& inner : loop.body) trip = trip + repeatedIn(inner);
  return *loop.trips * trip - of(loop.body);
}

}  // namespace kiln
