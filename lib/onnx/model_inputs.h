// The model's inputs, as the file declares them and the options change them.
#pragma once

#include "lib/onnx/importer.h"
#include "lib/onnx/scope.h"

namespace kiln::frontend {

/// Which of the dims that share a name are one size. It has a number for each input and axis that it tells
/// apart.
using DimGroups = std::map<std::pair<std::string, size_t>, size_t>;

/// Each dim whose name another has too, in a group of its own.
DimGroups repeatedDims(const SourceGraph& graph, const ImportOptions& options);

/// One item for each of the graph's inputs: a new parameter, a constant, or nothing where an initializer
/// stands in. Refuses options that name no input or symbol, or that contradict the file.
Items declareInputs(const SourceGraph& graph, const ImportOptions& options, const DimGroups& groups,
                    GraphBuilder& g);

/// The names of the inputs' symbolic dims. A dim that has none is named for its input, such as "x_dim0".
Names symbolsOf(const SourceGraph& graph);

/// Such as "f32[batch, 3, 224, ?]".
std::string describeType(const SourceValue& value);

}  // namespace kiln::frontend
