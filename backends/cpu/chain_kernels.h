#pragma once

#include "lib/kernel/backend.h"

namespace kiln::cpu {

/// Chains convs whose tensors would otherwise pass through memory: see lib/kernel/chain.h.
void chainKernels(Graph& graph, const Backend& backend);

}  // namespace kiln::cpu
