// Links in this process, with lld and a stub of the C library, so that no toolchain or sysroot is needed.
#pragma once

#include <string>

#include "lib/link/module_writer.h"

namespace kiln {

/// A shared library of the runtime and the variants' objects. Its last segment is a placeholder for the
/// payload. `alias` is a second name for the entry point.
std::string linkLibrary(const std::vector<ModuleVariant>& variants, const std::string& alias,
                        const std::string& soname);

/// The same as one relocatable object, whose only global symbol is `alias`.
std::string linkObject(const std::vector<ModuleVariant>& variants, const std::string& alias);

/// What a module for `target` loads: the C library, and any driver.
std::vector<std::string> neededLibraries(const Target& target);

}  // namespace kiln
