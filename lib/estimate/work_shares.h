// Estimates how much of a run each launch is, for progress reports.
#pragma once

#include <unordered_map>

#include "lib/kernel/plan.h"

namespace kiln {

/// In units of which one pass through the plan, with one trip of each loop, has format::kWholeRun.
class WorkShares {
 public:
  explicit WorkShares(const Plan& plan);

  struct Span {
    int32_t before = 0, after = 0;
  };
  /// Empty for a launch of the setup.
  Span of(const step::Launch& launch) const;
  /// Of one pass through these steps.
  int32_t of(const Steps& steps) const;
  /// What the further trips add, of those loops that know how many they take.
  Expr repeatedIn(const Steps& steps) const;

 private:
  std::unordered_map<const step::Launch*, Span> spans_;
};

}  // namespace kiln
