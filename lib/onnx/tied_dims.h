// Exporters give one name to sizes that have nothing to do with each other: "sequence" to a source and a
// target, or "None" to everything. So a name joins two dims only where the model's own guards tie them
// together.
#pragma once

#include "lib/onnx/model_inputs.h"

namespace kiln::frontend {

/// Merges the groups whose sizes `graph` compares, directly or by way of others. It was imported with
/// `groups`.
DimGroups mergeTiedDims(DimGroups groups, const Graph& graph);

}  // namespace kiln::frontend
