// How a plan's inputs and outputs appear from outside, in the C interface and in the metadata alike.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "kiln/module.h"
#include "lib/kernel/plan.h"

namespace kiln {

DLDataType dlpackType(DType dtype);

struct DimDescription {
  std::string name;  ///< Empty for a fixed size.
  int64_t min, typical, max;
};
DimDescription describeDim(Expr dim);

/// Tells what follows from the inputs' shapes from what only a run can tell.
class ShapeKnowledge {
 public:
  explicit ShapeKnowledge(const Plan& plan);

  bool dependsOnData(Expr e) const;
  bool dependsOnData(const Exprs& all) const;

 private:
  std::unordered_set<Expr> known_;
  mutable std::unordered_map<Expr, bool> abbreviations_;  ///< Whether each depends on data, once asked.
};

}  // namespace kiln
