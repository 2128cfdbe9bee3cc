// Runs modules for Windows under Wine, with the program of test/wine.
#pragma once

#include <string>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln::test {

/// Why that cannot be done on this machine, or nothing if it can.
std::string wineObstacle();

/// Writes its own files beside `dll`. A run that fails is a UserError with what it printed.
std::vector<Tensor> runUnderWine(const std::string& dll, const std::vector<Tensor>& inputs);

}  // namespace kiln::test
