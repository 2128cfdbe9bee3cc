#pragma once

#include <functional>
#include <string>

namespace kiln {

/// Makes a pipe at `path`, and returns what `write` puts there. It serves those parts of LLVM that write only
/// to a path, and that end the process if the disk is full.
std::string captureOutput(const std::string& path, const std::function<void()>& write);

}  // namespace kiln
