// A program whose registers have no rows yet.
#pragma once

#include <optional>

#include "test/cuda_sim/ptx/program.h"

namespace kiln::ptx {

struct Draft {
  struct Variable {
    int rows;
    std::optional<int> fixedRow;
    std::optional<uint64_t> constant;
  };
  /// A variable, from one of its rows on.
  struct Place {
    int variable, row = 0;
  };
  struct Step {
    Instruction instruction;
    std::vector<Place> operands;
    int results = 0;  ///< The first operands.
    std::optional<Place> guard;
  };

  std::vector<Variable> variables;
  std::vector<Step> steps;
  int fixedRows = 0;
};

/// PTX has a register for nearly every value, far more than the host's cache holds. So those that are never
/// live together get the same rows.
Program assignRows(const Draft& draft);

}  // namespace kiln::ptx
