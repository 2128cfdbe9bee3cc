#include "lib/tune/cost_model.h"

#include <fmt/core.h>

#include <algorithm>

namespace kiln::tune {
namespace {

double total(const std::vector<double*>& weights) {
  double sum = 0;
  for (const double* weight : weights) sum += *weight;
  return sum;
}

}  // namespace

std::vector<double*> CostModel::weightsOf(const std::string& workload, const Variant& variant) {
  std::vector<double*> weights;
  for (const std::string& scope : {variant.impl, workload + variant.impl}) {
    weights.push_back(&weights_[scope]);
    for (const auto& [knob, value] : variant.config)
      weights.push_back(&weights_[fmt::format("{} {}={}", scope, knob, value)]);
  }
  return weights;
}

void CostModel::learn(const std::string& workload, const Variant& variant, double logError) {
  // One disastrous config should not taint every knob value that it happens to have.
  samples_.push_back({weightsOf(workload, variant), std::clamp(logError, -1.0, 1.0)});
  fitted_ = false;
}

void CostModel::fit() {
  constexpr int kEpochs = 12;
  constexpr double kRate = 0.02;
  constexpr double kShrinkage = 0.1;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    for (const Sample& sample : samples_) {
      const double residual = sample.target - total(sample.weights);
      for (double* weight : sample.weights) *weight += kRate * (residual - kShrinkage * *weight);
    }
  }
  fitted_ = true;
}

double CostModel::logError(const std::string& workload, const Variant& variant) {
  if (!fitted_) fit();
  return total(weightsOf(workload, variant));
}

}  // namespace kiln::tune
