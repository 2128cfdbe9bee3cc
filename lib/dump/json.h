// The dumps that are JSON. No '<' appears in them, so they can stand inside a page's script element.
#pragma once

#include "lib/graph/text.h"
#include "lib/kernel/plan.h"

namespace kiln {

std::string toJson(const Model& model, const std::string& pass, const GraphText& text);
/// The kernels and the memory plan. `nodes` has the number of each operation's fused node.
std::string toJson(const Plan& plan, const std::vector<int>& nodes);

std::string toJson(const std::string& text);

/// Milliseconds by kernel, from what `kiln bench --profile --json` prints.
std::map<std::string, double> readProfile(const std::string& path);

}  // namespace kiln
