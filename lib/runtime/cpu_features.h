#pragma once

namespace kiln::runtime {

/// Whether this processor and its operating system support the extension that LLVM calls `name`.
bool cpuHas(const char* name);

}  // namespace kiln::runtime
