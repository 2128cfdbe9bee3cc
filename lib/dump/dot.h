// The graph for Graphviz.
#pragma once

#include <chrono>

#include "lib/graph/text.h"

namespace kiln {

/// A fused group is one box, a region of control flow is a cluster, and constants are left out. Node n of
/// `text` has the id "n" and its number.
std::string toDot(const Model& model, const GraphText& text);

struct Drawing {
  std::string svg;
  bool ranOutOfTime = false;
};

/// Has Graphviz's `dot` lay a graph out. There is no SVG if that is not installed, fails, or is still at work
/// at the deadline: its time depends on the lengths of the edges, and can be minutes for 1,000 nodes.
Drawing draw(const std::string& dot, std::chrono::steady_clock::time_point deadline);

}  // namespace kiln
