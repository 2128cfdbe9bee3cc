#pragma once

#include "lib/driver/options.h"

namespace kiln::test {

/// For a test that counts a schedule's own kernels: leaves out the check for outliers.
inline CompileOptions unguarded(CompileOptions options = {}) {
  options.disabledPasses.emplace_back("guard-products");
  return options;
}

}  // namespace kiln::test
