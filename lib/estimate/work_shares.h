// Estimates how much of a run each launch is, for progress reports.
#pragma once

#include <unordered_map>

#include "lib/kernel/plan.h"

namespace kiln {

/// Whether the step is a loop that knows how many trips it takes.
bool isWatched(const Step& step);

/// In units of which one pass through the plan, with one trip of each loop, has format::kWholeRun. A plan
/// with a watched loop counts only that, since what comes before would seem a large share of one trip.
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
  /// What the further trips of a watched loop add, with those of the watched loops in it.
  Expr repeatedIn(const Step& step) const;

 private:
  std::unordered_map<const step::Launch*, Span> spans_;
};

}  // namespace kiln
