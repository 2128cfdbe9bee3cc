// Links in this process, with lld and a stub of the C library, so that no toolchain or sysroot is needed.
#pragma once

#include <string>

#include "lib/kernel/device_code.h"
#include "lib/target/target.h"

namespace kiln {

/// A shared library of the runtime and the code's objects. Its last segment is a placeholder for the payload.
/// `alias` is a second name for the entry point.
std::string linkLibrary(const DeviceCode& code, const Target& target, const std::string& alias);

}  // namespace kiln
