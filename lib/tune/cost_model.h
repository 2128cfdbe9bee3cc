// Learns how far the schedules' own estimates are off.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/tune/records.h"

namespace kiln::tune {

/// A ridge regression of log(measured / estimated) on which value each knob has. Each workload has weights of
/// its own, and all share another set, so that what one layer teaches carries over to the next.
class CostModel {
 public:
  void learn(const std::string& workload, const Variant& variant, double logError);
  double logError(const std::string& workload, const Variant& variant);

 private:
  struct Sample {
    std::vector<double*> weights;
    double target;
  };
  std::vector<double*> weightsOf(const std::string& workload, const Variant& variant);
  void fit();

  std::map<std::string, double> weights_;
  std::vector<Sample> samples_;
  bool fitted_ = true;
};

}  // namespace kiln::tune
