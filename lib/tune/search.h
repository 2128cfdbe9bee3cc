// Decides what to try next for each workload, and which variant has won.
#pragma once

#include <random>
#include <set>

#include "lib/tune/cost_model.h"
#include "lib/tune/workload.h"

namespace kiln::tune {

/// What is known of a variant, from the trials so far.
struct Evidence {
  std::vector<double> ratios;
  double variance = 0;  ///< The sum of the trials' own.
  bool failed = false;

  double ratio() const;
  double noise() const;
};

struct Workload {
  std::string key;
  std::string name;  ///< Its first ONNX node.
  std::vector<Node*> nodes;
  Variant start;       ///< What a compile without records chooses.
  double seconds = 0;  ///< Of all its nodes, as they start.
  std::map<Variant, Evidence> tried;
  std::vector<Variant> promising;  ///< The best by the schedules' estimates.

  /// The fastest variant that has led `start` by more than the noise, over several trials; or else `start`.
  const Variant& winner() const;
  double winningRatio() const { return winner() == start ? 1 : tried.at(winner()).ratio(); }
};

class Search {
 public:
  Search(const Backend& backend, const SelectionOptions& selection)
      : backend_(backend), selection_(selection) {}

  /// Nothing once the workload's neighbourhood is used up.
  std::optional<Variant> propose(Workload& workload);
  void learn(Workload& workload, const Record& record);
  bool chance(double probability) { return std::bernoulli_distribution(std::min(probability, 1.0))(random_); }

 private:
  const Implementation* find(const Variant& variant) const;
  double estimate(const Workload& workload, const Variant& variant) const;
  void listPromising(Workload& workload) const;
  std::vector<Variant> untriedNeighborhood(const Workload& workload) const;

  const Backend& backend_;
  const SelectionOptions& selection_;
  CostModel model_;
  std::mt19937 random_{1};
};

}  // namespace kiln::tune
