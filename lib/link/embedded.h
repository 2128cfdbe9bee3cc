// Files that Kiln carries inside itself, so that it can write a module with nothing else installed.
#pragma once

#include <string_view>

#include "lib/target/target.h"

namespace kiln {

/// lib/runtime as one object, for the target's system, processor and device.
std::string_view runtimeObject(const Target& target);
/// The text of include/kiln/module.h.
std::string_view abiHeader();

}  // namespace kiln
