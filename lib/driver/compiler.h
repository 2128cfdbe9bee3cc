// From a model to a module.
#pragma once

#include "lib/driver/options.h"
#include "lib/kernel/plan.h"

namespace kiln {

/// Writes the module and its header, and returns the plan that the module runs.
Plan compile(Model model, const CompileOptions& options, const std::string& modulePath);
Plan compileFile(const std::string& modelPath, const CompileOptions& options, const std::string& modulePath);

}  // namespace kiln
