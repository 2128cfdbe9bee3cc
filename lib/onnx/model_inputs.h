// The model's inputs, as the file declares them and the options change them.
#pragma once

#include "lib/onnx/importer.h"
#include "lib/onnx/scope.h"

namespace kiln::frontend {

/// One item for each of the graph's inputs: a new parameter, a constant, or nothing where an initializer
/// stands in. Refuses options that name no input or symbol, or that contradict the file.
Items declareInputs(const SourceGraph& graph, const ImportOptions& options, GraphBuilder& g);

/// The names of the inputs' symbolic dims. A dim that has none is named for its input, such as "x_dim0".
Names symbolsOf(const SourceGraph& graph);

/// Such as "f32[batch, 3, 224, ?]".
std::string describeType(const SourceValue& value);

}  // namespace kiln::frontend
