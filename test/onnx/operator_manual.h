#pragma once

#include <string>

namespace kiln {

/// The text of docs/operators.md, from the table of ops.
std::string operatorManual();

}  // namespace kiln
