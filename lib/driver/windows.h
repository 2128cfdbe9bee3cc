// Reads the networks that --window and --ensemble name, and hands them to the pass.
#pragma once

#include "lib/driver/options.h"

namespace kiln {

/// As importModel. With windows, a batch that is not fixed becomes 1.
Model importNetwork(const std::string& path, const CompileOptions& options);

/// Applies `options.windows`, if there are any, to a graph as it was imported.
void applyWindows(Graph& network, const CompileOptions& options);

}  // namespace kiln
