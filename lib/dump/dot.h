// The graph for Graphviz.
#pragma once

#include <optional>

#include "lib/graph/text.h"

namespace kiln {

/// A fused group is one box, a region of control flow is a cluster, and constants are left out. Node n of
/// `text` has the id "n" and its number.
std::string toDot(const Model& model, const GraphText& text);

/// Has Graphviz's `dot` lay a graph out as SVG. Empty if that is not installed, or fails.
std::optional<std::string> drawSvg(const std::string& dot);

}  // namespace kiln
