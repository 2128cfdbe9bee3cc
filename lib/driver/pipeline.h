// The graph passes, in order.
#pragma once

#include "lib/driver/options.h"

namespace kiln {

/// `options.selection`, with what the -O level rules out.
SelectionOptions selectionOf(const CompileOptions& options);

/// The passes that `options` leave on. They refer to `backend` and `options`.
std::vector<Pass> pipeline(const Backend& backend, const CompileOptions& options);

}  // namespace kiln
