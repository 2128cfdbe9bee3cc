#include "lib/tune/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kiln::tune {
namespace {

// The best of many noisy measurements is usually luck, so a winner must repeat its lead.
constexpr size_t kTrialsToWin = 3;
constexpr double kLeastGain = 0.02;

constexpr size_t kPromisingPerImplementation = 48;
constexpr size_t kLeadersToVary = 2;
// The spread, in log time, of the random bonus that lets a variant be tried against the model's advice.
constexpr double kCuriosity = 0.04;

std::vector<Variant> fastestFirst(const Workload& workload) {
  std::vector<Variant> variants;
  for (const auto& [variant, evidence] : workload.tried) {
    if (!evidence.failed) variants.push_back(variant);
  }
  std::ranges::sort(variants, {}, [&](const Variant& variant) { return workload.tried.at(variant).ratio(); });
  return variants;
}

}  // namespace

double Evidence::ratio() const {
  return ratios.empty() ? 1 : std::accumulate(ratios.begin(), ratios.end(), 0.0) / std::ssize(ratios);
}

double Evidence::noise() const {
  double scatter = 0;
  for (const double each : ratios) scatter += (each - ratio()) * (each - ratio());
  return std::sqrt(std::max(variance, scatter)) / std::max<double>(1, std::ssize(ratios));
}

const Variant& Workload::winner() const {
  const Variant* best = &start;
  double least = 1 - kLeastGain;
  for (const auto& [variant, evidence] : tried) {
    const double atWorst = evidence.ratio() + 2 * evidence.noise();
    if (evidence.failed || evidence.ratios.size() < kTrialsToWin || atWorst >= least) continue;
    best = &variant;
    least = atWorst;
  }
  return *best;
}

const Implementation* Search::find(const Variant& variant) const {
  return *std::ranges::find(backend_.implementations(), variant.impl, &Implementation::name);
}

double Search::estimate(const Workload& workload, const Variant& variant) const {
  return std::log(find(variant)->seconds(*workload.nodes[0], variant.config, backend_.target));
}

void Search::listPromising(Workload& workload) const {
  const Node& node = *workload.nodes[0];
  for (const Implementation* impl : backend_.implementations()) {
    if (impl->op != node.op->name || !impl->refusal(node, backend_.target).empty()) continue;
    std::vector<std::pair<double, Variant>> ranked;
    for (const Config& config : impl->configs(node, backend_.target)) {
      ranked.emplace_back(impl->seconds(node, config, backend_.target), Variant{impl->name, config});
    }
    std::ranges::sort(ranked);
    ranked.resize(std::min(ranked.size(), kPromisingPerImplementation));
    for (auto& [seconds, variant] : ranked) workload.promising.push_back(std::move(variant));
  }
}

std::vector<Variant> Search::untriedNeighborhood(const Workload& workload) const {
  std::vector<Variant> leaders = fastestFirst(workload);
  leaders.resize(std::min(leaders.size(), kLeadersToVary));
  leaders.push_back(workload.winner());
  std::set<Variant> pool(workload.promising.begin(), workload.promising.end());
  for (const Variant& leader : leaders) {
    for (Config& config : find(leader)->neighbors(*workload.nodes[0], leader.config, backend_.target))
      pool.insert({leader.impl, std::move(config)});
  }
  std::erase_if(pool, [&](const Variant& variant) {
    return variant == workload.start || workload.tried.contains(variant);
  });
  return {pool.begin(), pool.end()};
}

std::optional<Variant> Search::propose(Workload& workload) {
  for (const Variant& variant : fastestFirst(workload)) {
    const Evidence& evidence = workload.tried.at(variant);
    if (evidence.ratio() + evidence.noise() / 3 < workload.winningRatio() - kLeastGain &&
        evidence.ratios.size() < 2 * kTrialsToWin && variant != workload.winner()) {
      return variant;
    }
  }
  if (workload.promising.empty()) listPromising(workload);
  std::vector<std::pair<double, Variant>> ranked;
  std::normal_distribution bonus(0.0, kCuriosity);
  for (Variant& variant : untriedNeighborhood(workload)) {
    const double predicted =
        estimate(workload, variant) + model_.logError(workload.key, variant) + bonus(random_);
    ranked.emplace_back(predicted, std::move(variant));
  }
  std::ranges::sort(ranked);
  for (const auto& [predicted, variant] : ranked) {
    if (isLegal(variant, *workload.nodes[0], backend_, selection_)) return variant;
    workload.tried[variant].failed = true;
  }
  return std::nullopt;
}

void Search::learn(Workload& workload, const Record& record) {
  Evidence& evidence = workload.tried[record.variant];
  if (record.kind == Record::Kind::Failed) {
    evidence.failed = true;
    return;
  }
  evidence.ratios.push_back(record.ratio);
  evidence.variance += record.noise * record.noise;
  const double expected = estimate(workload, record.variant) - estimate(workload, workload.start);
  model_.learn(workload.key, record.variant, std::log(record.ratio) - expected);
}

}  // namespace kiln::tune
