// The graph passes, in order.
#pragma once

#include <functional>

#include "lib/driver/options.h"

namespace kiln {

struct Pass {
  std::string name;
  /// The lowest -O at which it runs. Those at 0 are needed for a module and cannot be disabled.
  int level;
  std::function<void(Graph&)> run;
};

/// `options.selection`, with what the -O level rules out.
SelectionOptions selectionOf(const CompileOptions& options);

/// The passes that `options` leave on. They refer to `backend` and `options`.
std::vector<Pass> pipeline(const Backend& backend, const CompileOptions& options);

}  // namespace kiln
